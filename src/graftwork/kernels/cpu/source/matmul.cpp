// Computes sums of matmuls, such as a projection plus its LoRA updates, in one pass over the output.
//
// A piece of the weight is dequantized and packed into the L1 cache, and every row is multiplied by it. With very few
// rows, the weight is multiplied as it is read. Either way an output is one chain of multiply-adds, through the terms
// in their order, so its bits depend on nothing but its own row.

#include "amx.h"
#include "matmul_plan.h"

namespace {

struct MatmulList {
  Size count;  // the matmuls follow, each with its terms
};

template <bool Pairs>
__attribute__((noinline)) void multiply_on_vectors(float* sums, Accumulation accumulation, const float* left,
                                                   const float* right, Size rows, Size columns, Size words,
                                                   Lines ahead) {
  for_each_tile_across(rows, columns, [&](auto height, auto vectors, Size column) __attribute__((always_inline)) {
    multiply_tile<decltype(height)::value, decltype(vectors)::value, Pairs>(
        sums + column, PIECE_COLUMNS, accumulation, {left, PIECE_WORDS}, {right + column, PIECE_COLUMNS}, words,
        std::exchange(ahead, {}));
  });
}

template <Arithmetic A>
class BlockRunner {
 public:
  // By the end of the block, the prefetcher is to have reached `goal`.
  BlockRunner(MatmulPlan& plan, const MatmulBlock& block, float* left, float* sums, Padding padding, Size goal)
      : plan_(plan), block_(block), matmul_(*block.matmul), left_(left), sums_(sums), padding_(padding), goal_(goal) {}

  void run() {
    block_.streams ? run_streamed() : run_packed();
    const RowGroups& groups = matmul_.groups;
    if (block_.is_last && !block_.rows.first && !groups.ends && matmul_.end()[-1].filter.passes(0))
      for (Size row = padding_.distinct(groups.rows); row < groups.rows; row++) write(row, sums_);
  }

 private:
  static constexpr bool USES_AMX = uses_amx(A);
  static constexpr Size ROWS = USES_AMX ? AMX_ROWS : TILE_ROWS;

  void run_streamed() {
    const Range rows = block_.rows;
    const Size slice_stride = rows.size() * PIECE_WORDS;
    for (Size row = rows.first; row < rows.last; row++) store(sums_of(row), Vector{});
    for (Size index = 0; index < block_.slices.size();) {
      const DepthSlice* const slices = &plan_.slices[block_.slices.first + index];
      const MatmulTerm& term = *slices->term;
      const Size count = ceil_div(packed_words(A, term.depth), PIECE_WORDS);
      const Piece piece{term.right, block_.group, block_.columns.first, block_.columns.size(), 0, term.depth};
      const bool is_last = index + count == block_.slices.size();
      term.filter.for_each_run(rows.first, rows.last, [&](Size first, Size last) {
        float* const left = left_ + index * slice_stride + (first - rows.first) * PIECE_WORDS;
        for (Size slice = 0; block_.packs_left && slice < count; slice++)
          pack_tile(left + slice * slice_stride, slices[slice], {first, last}, last);
        const Size own_lines = LANES * term.depth * term.right.bits / (8 * LINE_BYTES);
        const Size lines = is_last ? goal_ - plan_.prefetcher.taken() : own_lines;
        if constexpr (CAN_STREAM && !USES_AMX)
          stream<A>(sums_of(first), last - first, left, slice_stride, piece, plan_.prefetcher, lines);
        for (Size row = first; is_last && row < last; row++) write(row, sums_of(row));
      });
      index += count;
    }
  }

  void run_packed() {
    Size depth_left = 0;
    for (Size index = block_.slices.first; index < block_.slices.last; index++) depth_left += plan_.slices[index].depth;
    const bool starts_filtered = block_.is_first && plan_.slices[block_.slices.first].term->filter.adapters;
    if (starts_filtered) std::fill_n(sums_, block_.rows.size() * PIECE_COLUMNS, 0.f);
    for (Size index = 0; index < block_.slices.size(); index++) {
      const DepthSlice& slice = plan_.slices[block_.slices.first + index];
      const bool overwrites = block_.is_first && !index && !starts_filtered;
      const Size lines = std::max<Size>(0, goal_ - plan_.prefetcher.taken()) * slice.depth / depth_left;
      run_slice(slice, left_ + index * block_.rows.size() * PIECE_WORDS,
                overwrites              ? OVERWRITE
                : matmul_.is_transposed ? CONTINUE
                                        : ADD,
                block_.is_last && index + 1 == block_.slices.size(), lines);
      depth_left -= slice.depth;
    }
  }

  // Packing and the tiles share the `lines` to prefetch, roughly as they share the time.
  void run_slice(const DepthSlice& slice, float* left, Accumulation accumulation, bool finishes, Size lines) {
    const MatmulTerm& term = *slice.term;
    const Range rows = block_.rows, columns = block_.columns;
    const Size words = packed_words(A, slice.depth), tiles = ceil_div(rows.size(), ROWS);
    Prefetcher& prefetcher = plan_.prefetcher;
    const Size goal = prefetcher.taken() + lines;

    alignas(64) float right[PIECE_WORDS * PIECE_COLUMNS];
    const Piece piece{term.right, block_.group, columns.first, columns.size(), slice.first, slice.depth};
    if (matmul_.is_transposed)
      pack_transposed<A>(right, piece, prefetcher, std::max(lines / (1 + rows.size()), lines - tiles * words));
    else
      pack_rows<A>(right, piece);
    if (USES_AMX) std::fill(right + ceil_div(slice.depth, 2) * PIECE_COLUMNS, right + words * PIECE_COLUMNS, 0.f);

    const Size lines_per_tile = ceil_div(std::max<Size>(0, goal - prefetcher.taken()), tiles);
    term.filter.for_each_run(rows.first, rows.last, [&](Size first, Size last) {
      for (Size row = first, height; row < last; row += height) {
        height = USES_AMX ? std::min(ROWS, last - row) : next_tile_rows(last - row);
        float *const tile_left = left + (row - rows.first) * PIECE_WORDS, *const sums = sums_of(row);
        if (block_.packs_left) pack_tile(tile_left, slice, {row, row + height}, last);
        if (finishes)
          for (Size at = row; at < row + height; at++)
            prefetch((matmul_.out[at] + columns.first).data, columns.size() * matmul_.out.values.item_bytes);
        const Lines ahead = prefetcher.take(USES_AMX ? 0 : std::min(lines_per_tile, words));
        prefetcher.issue(lines_per_tile - ahead.count);
        if constexpr (USES_AMX)
          multiply_on_amx(sums, accumulation != OVERWRITE, tile_left, right, height, words);
        else
          multiply_on_vectors<A == PAIRED_BFLOAT16>(sums, accumulation, tile_left, right, height, columns.size(), words,
                                                    ahead);
        for (Size at = row; finishes && at < row + height; at++) write(at, sums_of(at));
      }
    });
  }

  float* sums_of(Size row) const { return sums_ + (row - block_.rows.first) * PIECE_COLUMNS; }

  void pack_tile(float* to, const DepthSlice& slice, Range rows, Size last) const {
    const Rows& left = slice.term->left;
    for (Size row = rows.first; row < rows.last; row++, to += PIECE_WORDS) {
      if (row + ROWS < last) prefetch((left[row + ROWS] + slice.first).data, slice.depth * left.values.item_bytes);
      pack_left<A>(to, left[row] + slice.first, slice.depth);
    }
  }

  INLINE void write(Size row, const float* sums) const {
    const Values to = matmul_.out[row] + block_.columns.first;
    const Size width = block_.columns.size();
    const float scale = matmul_.scale;
    for (Size at = 0; at < width; at += LANES)
      to.store(at, width, matmul_.out.index ? to.load(at, width) + load(sums + at) * scale : load(sums + at) * scale);
  }

  MatmulPlan& plan_;
  const MatmulBlock& block_;
  const Matmul& matmul_;
  float *const left_, *const sums_;
  const Padding padding_;
  const Size goal_;
};

}  // namespace

KERNEL matmuls(const MatmulList& list, Team& team) {
  constexpr Size MIN_LINES_AHEAD = 256, MAX_LINES_AHEAD = 4096;
  constexpr Size SPARE_ROWS = 16;  // a kernel may read that many rows, however few it needs
  constexpr Arithmetic BFLOAT16 = HAS_BFLOAT16_PRODUCTS ? PAIRED_BFLOAT16 : WIDENED_BFLOAT16;
  static thread_local MatmulPlan reused_plan;
  static thread_local Scratch memory;
  MatmulPlan& plan = reused_plan;
  plan.make((const Matmul*)(&list + 1), list.count, team);
  float* const sums = memory.floats(plan.sums_floats + plan.left_floats + SPARE_ROWS * PIECE_WORDS);
  float* const left = sums + plan.sums_floats;
  [[maybe_unused]] const AmxScope amx;
  for (const MatmulBlock& block : plan.blocks) {
    plan.prefetcher.read_up_to(block.lines_end);
    for (Size count = block.barriers; count--;)  // a thread with less of the work before it can fetch ahead
      team.barrier([&] {
        plan.prefetcher.issue(std::min<Size>(8, block.lines_end + MAX_LINES_AHEAD - plan.prefetcher.taken()));
      });
    const MatmulBlock& next = &block == &plan.blocks.back() ? block : (&block)[1];
    const Size goal = std::max(next.lines_end, std::min(block.lines_end + MIN_LINES_AHEAD, plan.prefetcher.queued()));
    if (block.matmul->arithmetic() == FLOAT32)
      BlockRunner<FLOAT32>(plan, block, left, sums + block.sums_offset, team.padding, goal).run();
    else
      BlockRunner<BFLOAT16>(plan, block, left, sums + block.sums_offset, team.padding, goal).run();
  }
  while (plan.final_barriers--) team.barrier();
}
