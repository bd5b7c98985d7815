// Attention residuals: a token's entries are averaged under a softmax over rms_norm(entry) @ query, in fp32.

#include <cmath>

#include "team.h"
#include "values.h"

struct ResidualMixJob {
  Values mixed;
  const float* query;
  float *inverse_rms, *scores;  // [count, rows], for the backward pass
  double eps;
  Size count, rows, width;

  // The entries, [rows, width] each, follow the job in memory.
  INLINE Values entry(Size index, Size row) const { return ((const Values*)(this + 1))[index] + row * width; }
};

namespace {

thread_local Scratch scratch;

}  // namespace

KERNEL residual_mix(const ResidualMixJob& job, Team& team) {
  const Size width = job.width;
  float* const weights = scratch.floats(job.count);
  team.for_each_row(job.rows, [&](Size row) {
    float best = -INFINITY, total = 0;
    for (Size index = 0; index < job.count; index++) {
      Vector squares{}, dot{};
      for (Size k = 0; k < width; k += LANES) {
        const Vector x = job.entry(index, row).load(k, width);
        squares = multiply_add(x, x, squares);
        dot = multiply_add(x, load(job.query + k, width - k), dot);
      }
      const Size at = index * job.rows + row;
      job.inverse_rms[at] = 1 / std::sqrt(sum(squares) / width + float(job.eps));
      weights[index] = job.scores[at] = sum(dot) * job.inverse_rms[at];
      best = std::max(best, weights[index]);
    }
    for (Size index = 0; index < job.count; index++) total += weights[index] = std::exp(weights[index] - best);
    for (Size k = 0; k < width; k += LANES) {
      Vector mixed{};
      for (Size index = 0; index < job.count; index++)
        mixed = multiply_add(job.entry(index, row).load(k, width), splat(weights[index]), mixed);
      (job.mixed + row * width).store(k, width, mixed / total);
    }
  });
}
