// The threads that run a program. Every one of them calls each kernel, and takes its part of the work there.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdlib>

#include "simd.h"

// A kernel takes a job, which is a struct of 8-byte fields in the order in which Python passes them.
#define KERNEL extern "C" void

struct Range {
  Size first, last;

  INLINE Size size() const { return last - first; }
};

// A recorded pass is replayed on padded batches, whose rows from `real` on repeat the first.
struct Padding {
  Size real, padded;

  // Of the rows of an operand, those that must be computed. The others can take a copy of the first result.
  INLINE Size distinct(Size rows) const { return rows == padded ? real : rows; }
};

class Team {
 public:
  struct Counters {
    alignas(64) std::atomic<Size> arrivals{0};
    alignas(64) std::atomic<Size> tickets{0};
  };

  Team(Counters& counters, Size rank, Size size, Padding padding)
      : rank(rank), size(size), padding(padding), counters_(counters), ticket_(rank) {}

  // The threads spin, since a decoding step has hundreds of barriers, and waking a thread takes longer than most
  // kernels.
  template <class Idle>
  INLINE void barrier(Idle while_waiting) {
    expected_arrivals_ += size;
    counters_.arrivals.fetch_add(1, std::memory_order_acq_rel);
    for (Size spins = 0; counters_.arrivals.load(std::memory_order_acquire) < expected_arrivals_; spins++) {
      while_waiting();
      if (spins > 4000) sched_yield();  // the thread that is awaited may need this core
#if defined(__x86_64__)
      _mm_pause();
#endif
    }
  }

  void barrier() {
    barrier([] {});
  }

  // This thread's part of `total` equal tasks. Another `turn` gives the larger parts to other threads.
  Range share(Size total, Size turn = 0) const {
    const Size place = (rank + turn) % size;
    return {ceil_div(total * place, size), ceil_div(total * (place + 1), size)};
  }

  template <class Body>
  INLINE void for_each_row(Size rows, Body body) const {
    for (auto [row, last] = share(rows); row < last; row++) body(row);
  }

  // For unequal tasks: each goes to whichever thread is free. A ticket past the last task is kept for the next call.
  template <class Body>
  INLINE void for_each_task(Size total, Body body) {
    for (; ticket_ < earlier_tasks_ + total; ticket_ = size + counters_.tickets.fetch_add(1, std::memory_order_relaxed))
      body(ticket_ - earlier_tasks_);
    earlier_tasks_ += total;
  }

  const Size rank, size;
  const Padding padding;

 private:
  Counters& counters_;
  Size expected_arrivals_ = 0, earlier_tasks_ = 0, ticket_;
};

// An aligned buffer that a thread reuses from call to call. Its content is lost when it grows.
class Scratch {
 public:
  float* floats(Size count) {
    if (count > capacity_) {
      free(data_);
      capacity_ = round_up(count, 1024);
      data_ = (float*)aligned_alloc(64, 4 * capacity_);
    }
    return data_;
  }
  ~Scratch() { free(data_); }

 private:
  float* data_ = nullptr;
  Size capacity_ = 0;
};
