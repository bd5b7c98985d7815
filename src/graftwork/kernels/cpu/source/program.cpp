// Runs a list of kernel calls on one team of threads, which stay awake from the first call to the last.

#include <omp.h>

#include "team.h"

namespace {

// Its job follows it in memory, and the next call follows that.
struct KernelCall {
  void (*kernel)(const void* job, Team& team);
  Size job_bytes;
};

}  // namespace

extern "C" void run_program(const char* program, Size bytes, Size threads, Size real_rows, Size padded_rows) {
  Team::Counters counters;
#pragma omp parallel num_threads(threads)
  {
    Team team(counters, omp_get_thread_num(), omp_get_num_threads(), {real_rows, padded_rows});
    for (const char* next = program; next < program + bytes;) {
      if (next > program) team.barrier();
      const KernelCall* call = (const KernelCall*)next;
      call->kernel(call + 1, team);
      next += sizeof(KernelCall) + call->job_bytes;
    }
  }
}

// Tells which build is loaded: 16 for AVX-512, 8 for AVX2 and 4 for NEON.
extern "C" int vector_lanes() { return LANES; }
