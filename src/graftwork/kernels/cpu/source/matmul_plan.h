// Cuts a list of matmuls into the blocks that one thread computes. No sum is split among threads.
#pragma once

#include "streaming.h"
#include "team.h"

struct MatmulTerm {
  Rows left;
  Size depth;
  MatrixStack right;
  RowFilter filter;
};

// out = scale * the sum of left @ right over the terms, which follow this struct in memory. Only the rows that the last
// term's filter passes are written. If `out` has an index, the result is added to the indexed rows instead.
struct Matmul {
  Rows out;
  Size columns;
  RowGroups groups;
  double scale;
  Size is_transposed;  // the right matrices are [columns, depth]
  Size needs_barrier;  // it reads the output of an earlier matmul in the same list
  Size term_count;

  const MatmulTerm* begin() const { return (const MatmulTerm*)(this + 1); }
  const MatmulTerm* end() const { return begin() + term_count; }

  Arithmetic arithmetic() const {
    return !begin()->left.values.is_bfloat16() ? FLOAT32 : HAS_BFLOAT16_PRODUCTS ? PAIRED_BFLOAT16 : WIDENED_BFLOAT16;
  }
};

// A range of one term's depth, which is packed at once.
struct DepthSlice {
  const MatmulTerm* term;
  Size first, depth;
};

// Some rows by at most PIECE_COLUMNS columns of an output, over all of the depth or over a part of it.
struct MatmulBlock {
  const Matmul* matmul;
  Size group;
  Range rows, columns, slices;
  Size sums_offset;  // where its sums wait between slices
  bool streams;      // it has LANES columns, and its weights are multiplied as they are read, without being packed
  bool packs_left;   // or else the block before it has packed the same rows and slices
  bool is_first, is_last;  // along the depth
  Size barriers;           // to pass before it
  Size lines_end;          // where its weights end in the prefetcher's queue
};

class MatmulPlan {
 public:
  std::vector<MatmulBlock> blocks;
  std::vector<DepthSlice> slices;
  Prefetcher prefetcher;
  Size final_barriers, left_floats, sums_floats;

  void make(const Matmul* matmul, Size count, const Team& team) {
    blocks.clear(), slices.clear(), prefetcher.clear();
    final_barriers = left_floats = sums_floats = turn_ = 0;
    for (; count--; matmul = (const Matmul*)matmul->end()) {
      final_barriers += matmul->needs_barrier;
      const RowGroups& groups = matmul->groups;
      for (Size group = 0; group < groups.count; group++) {
        const Range rows{groups.first(group), groups.ends ? groups.last(group) : team.padding.distinct(groups.rows)};
        if (matmul->end()[-1].filter.passes_any(rows.first, rows.last)) add_group(*matmul, group, rows, team);
      }
    }
  }

 private:
  static constexpr Size COLUMN_UNIT = 2 * LANES, FEW_ROWS = 12;
  static constexpr Size LEFT_FLOATS = 1 << 18;  // the packed rows should stay in the L2 cache
  static constexpr Size MIN_ROWS = 192, MAX_ROWS = 384, NARROW_ROWS = 48, PANEL_COLUMNS = 2048;

  // A task is a range of rows by COLUMN_UNIT columns. A thread takes consecutive ones, so its weights are contiguous.
  void add_group(const Matmul& matmul, Size group, Range rows, const Team& team) {
    const Size units = ceil_div(matmul.columns, COLUMN_UNIT);
    Size words = 0;
    for (const MatmulTerm& term : matmul) words += packed_words(matmul.arithmetic(), term.depth);
    const Size limit = units < 2 ? NARROW_ROWS : std::clamp(LEFT_FLOATS / std::max<Size>(words, 1), MIN_ROWS, MAX_ROWS);
    const Size height = round_up(ceil_div(rows.size(), ceil_div(rows.size(), limit)), TILE_ROWS);
    const Size bands = ceil_div(rows.size(), height);
    // Groups add to the same rows of an indexed output. Each thread keeps to its columns, so they do that in order.
    const bool scatters = matmul.out.index;
    const Range tasks = scatters ? team.share(units) : team.share(bands * units, turn_);
    turn_ += bands * units % team.size != 0;
    for (Size band = 0; band < bands; band++) {
      const Size skipped = scatters ? 0 : band * units, first = rows.first + band * height;
      const Range columns{std::max<Size>(tasks.first - skipped, 0) * COLUMN_UNIT,
                          std::min((tasks.last - skipped) * COLUMN_UNIT, matmul.columns)};
      if (columns.size() > 0) add_band(matmul, group, {first, std::min(first + height, rows.last)}, columns);
    }
  }

  void add_band(const Matmul& matmul, Size group, Range rows, Range columns) {
    if (!matmul.end()[-1].filter.passes_any(rows.first, rows.last)) return;
    const Range all = add_slices(matmul, rows);
    // If the rows are too deep to be packed at once, the sums of a panel of columns wait for the next part.
    const Size parts = ceil_div(all.size(), LEFT_FLOATS / (rows.size() * PIECE_WORDS));
    const Size step = ceil_div(all.size(), parts), panel_columns = parts > 1 ? PANEL_COLUMNS : columns.size();
    const bool streams = can_stream(matmul, rows) && parts == 1;
    const Size width = streams ? LANES : PIECE_COLUMNS;
    left_floats = std::max(left_floats, step * rows.size() * PIECE_WORDS);
    for (Size panel = columns.first; panel < columns.last; panel += panel_columns)
      for (Size first = all.first; first < all.last; first += step)
        for (Size column = panel; column < std::min(panel + panel_columns, columns.last); column += width) {
          const Range own{column, std::min(column + width, columns.last)};
          const Range part{first, std::min(first + step, all.last)};
          const Size offset = parts > 1 ? (column - panel) * rows.size() : 0;
          sums_floats = std::max(sums_floats, offset + PIECE_COLUMNS * rows.size());
          queue_weights(matmul, group, own, part);
          blocks.push_back({&matmul, group, rows, own, part, offset, streams, column == panel, first == all.first,
                            part.last == all.last, std::exchange(final_barriers, 0), prefetcher.queued()});
        }
  }

  static bool can_stream(const Matmul& matmul, Range rows) {
    return CAN_STREAM && matmul.is_transposed && rows.size() <= MAX_STREAMED_ROWS && !uses_amx(matmul.arithmetic());
  }

  // With few rows, short slices alternate reading and arithmetic more finely. With many, long ones have less overhead.
  Range add_slices(const Matmul& matmul, Range rows) {
    const Size start = slices.size(), longest = (matmul.arithmetic() == PAIRED_BFLOAT16 ? 2 : 1) * PIECE_WORDS;
    for (const MatmulTerm& term : matmul) {
      const bool is_short = matmul.is_transposed && rows.size() <= FEW_ROWS && !can_stream(matmul, rows);
      const Size step = !is_short ? longest : term.right.bits == 4 ? 8 * LANES : 64;
      if (term.filter.passes_any(rows.first, rows.last))
        for (Size first = 0; first < term.depth; first += step)
          slices.push_back({&term, first, std::min(step, term.depth - first)});
    }
    return {start, Size(slices.size())};
  }

  void queue_weights(const Matmul& matmul, Size group, Range columns, Range part) {
    for (Size index = part.first; index < part.last;) {
      const MatmulTerm* term = slices[index].term;
      Range depth{slices[index].first, slices[index].first};
      for (; index < part.last && slices[index].term == term; index++) depth.last += slices[index].depth;
      const Range down = matmul.is_transposed ? columns : depth, across = matmul.is_transposed ? depth : columns;
      const MatrixStack& right = term->right;
      if (right.scales) {
        const Size first = right.scale_index(across.first), count = right.scale_index(across.last - 1) + 1 - first;
        prefetcher.add(right.scales_of(group, down.first) + first * right.scale_bytes, down.size(),
                       count * right.scale_bytes, right.scale_row_stride);
      }
      prefetcher.add(right.address(group, down.first, across.first), down.size(),
                     ceil_div(across.size() * right.bits, 8), right.row_stride);
    }
  }

  Size turn_;
};
