// The product of a few rows, as in decoding. Weights go from memory through the registers, and are never stored.
// It reads only LANES rows of the weight at a time, which is what lets it reach the speed of memory.
#pragma once

#include "packing.h"

// A row has one chain of multiply-adds here. With narrower vectors, waiting on that chain takes longer than packing.
constexpr bool CAN_STREAM = LANES == 16;
constexpr Size MAX_STREAMED_ROWS = 8;

// A sink for the readers of packing.h, which multiplies each word by every row at once.
template <Arithmetic A, int Rows>
struct RowProducts {
  Vector sums[Rows];
  const float* left;  // [slices, rows of the block, PIECE_WORDS]
  Size slice_stride, word = 0;

  INLINE void put(int ahead, Vector columns) {
    UNROLLED for (int row = 0; row < Rows; row++) sums[row] =
        add_product<A == PAIRED_BFLOAT16>(sums[row], splat(left[row * PIECE_WORDS + ahead]), columns);
  }

  INLINE void advance(int words) {
    left += words, word += words;
    if (word == PIECE_WORDS) left += slice_stride - PIECE_WORDS, word = 0;
  }
};

// Continues the sums of up to `Rows` rows over a whole term.
template <Arithmetic A, int Rows>
__attribute__((noinline)) void stream_rows(float* sums, Size rows, const float* left, Size slice_stride,
                                           const Piece& piece, Prefetcher& prefetcher, Size lines) {
  RowProducts<A, Rows> products{{}, left, slice_stride};
  UNROLLED for (int row = 0; row < Rows; row++) if (row < rows) products.sums[row] = load(sums + row * PIECE_COLUMNS);
  read_columns<A>(products, piece, prefetcher, lines);
  UNROLLED for (int row = 0; row < Rows; row++) if (row < rows) store(sums + row * PIECE_COLUMNS, products.sums[row]);
}

// `left` must have room for MAX_STREAMED_ROWS, since the rows are rounded up to a power of two.
template <Arithmetic A>
void stream(float* sums, Size rows, const float* left, Size slice_stride, const Piece& piece, Prefetcher& prefetcher,
            Size lines) {
  const auto kernel = rows == 1   ? stream_rows<A, 1>
                      : rows == 2 ? stream_rows<A, 2>
                      : rows <= 4 ? stream_rows<A, 4>
                                  : stream_rows<A, MAX_STREAMED_ROWS>;
  kernel(sums, rows, left, slice_stride, piece, prefetcher, lines);
}
