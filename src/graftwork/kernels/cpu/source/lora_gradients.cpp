// The gradients of LoRA's A and B, in fp32.

#include "operands.h"
#include "team.h"
#include "tiles.h"

namespace {

// The gradient of one LoRA matrix. For each group of rows it is narrow.T @ wide, of shape [rank, columns].
struct LoraGradient {
  float* out;
  Size group_stride, rank_stride, column_stride;
  Rows narrow, wide;
  Size rank, columns;
  RowGroups groups;
  RowFilter filter;
};

struct LoraGradientList {
  Size count;  // the gradients follow
};

constexpr Size ROWS = 24, MAX_COLUMNS = 256;  // 24 KiB, which fits in the L1 cache

// Computes `columns` from `column` on, for one group. `width` is their number, padded to whole tiles.
void compute_block(const LoraGradient& job, Size group, Size column, Size columns, Size width) {
  static thread_local Scratch memory;
  const Size rank = job.rank, padded_rank = round_up(rank, LANES);
  float* const wide = memory.floats(ROWS * (width + padded_rank) + rank * width);
  float *const narrow = wide + ROWS * width, *const sums = narrow + ROWS * padded_rank;
  std::fill_n(sums, rank * width, 0.f);
  job.filter.for_each_run(job.groups.first(group), job.groups.last(group), [&](Size first, Size last) {
    for (; first < last; first += ROWS) {
      const Size rows = std::min(ROWS, last - first);
      for (Size row = 0; row < rows; row++) {
        const Size ahead = std::min(first + row + ROWS, last - 1);
        prefetch((job.wide[ahead] + column).data, columns * job.wide.values.item_bytes);
        write_padded(wide + row * width, job.wide[first + row] + column, columns);
        write_padded(narrow + row * padded_rank, job.narrow[first + row], rank);
      }
      tile_matmul(sums, width, ADD, {narrow, 1, padded_rank}, {wide, width}, rank, columns, rows);
    }
  });
  float* const out = job.out + group * job.group_stride + column * job.column_stride;
  for (Size index = 0; index < rank; index++)
    for (Size at = 0; at < columns; at++)
      out[index * job.rank_stride + at * job.column_stride] = sums[index * width + at];
}

}  // namespace

KERNEL lora_gradients(const LoraGradientList& list, Team& team) {
  const LoraGradient* const gradients = (const LoraGradient*)(&list + 1);
  for (const LoraGradient* job = gradients; job < gradients + list.count; job++) {
    const Size width = round_up(ceil_div(job->columns, ceil_div(job->columns, MAX_COLUMNS)), 64);
    const Size blocks = ceil_div(job->columns, width);
    team.for_each_task(job->groups.count * blocks, [&](Size task) {
      const Size column = task % blocks * width;
      compute_block(*job, task / blocks, column, std::min(width, job->columns - column), width);
    });
  }
}
