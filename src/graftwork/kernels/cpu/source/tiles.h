// The micro-kernel that every product runs on. Each element of a result is one chain of multiply-adds along the depth,
// so its bits depend neither on the size of its tile nor on the other rows.
#pragma once

#include "prefetch.h"
#include "values.h"

#if defined(__AVX512BF16__)
constexpr bool HAS_BFLOAT16_PRODUCTS = true;
#else
constexpr bool HAS_BFLOAT16_PRODUCTS = false;
#endif

constexpr int TILE_ROWS = 6, MAX_TILE_VECTORS = 4;
// As many as fit in the registers.
constexpr int tile_vectors(int rows) { return REGISTERS == 32 || rows <= 2 ? MAX_TILE_VECTORS : 2; }

// With `Pairs`, each lane of a and b holds two bf16 values, and both products are added.
// The assembly keeps each sum in its register. Otherwise GCC moves sums around, and with 16 registers it spills them.
template <bool Pairs>
INLINE Vector add_product(Vector sum, Vector a, Vector b) {
#if defined(__x86_64__)
  if constexpr (Pairs)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

struct StridedMatrix {
  const float* data;
  Size row_stride, column_stride = 1;
};

// What a product does with the values that its output holds.
enum Accumulation {
  OVERWRITE,
  CONTINUE,  // each chain goes on from them, so the bits do not depend on where the depth was cut
  ADD,       // each chain starts at zero and is added to them, which loses less to rounding over a great depth
};

// Computes `Rows` rows of `Vectors` vectors. Meanwhile it prefetches `ahead`, which has no more lines than `depth`.
template <int Rows, int Vectors, bool Pairs = false>
INLINE void multiply_tile(float* out, Size out_stride, Accumulation accumulation, StridedMatrix left,
                          StridedMatrix right, Size depth, Lines ahead = {}) {
  Vector sums[Rows][Vectors] = {};
  if (accumulation == CONTINUE)
    UNROLLED for (int row = 0; row < Rows; row++) UNROLLED for (int vector = 0; vector < Vectors; vector++)
        sums[row][vector] = load(out + row * out_stride + vector * LANES);
  const auto step = [&](Size k) __attribute__((always_inline)) {
    Vector columns[Vectors];
    UNROLLED for (int vector = 0; vector < Vectors; vector++) columns[vector] =
        load(right.data + k * right.row_stride + vector * LANES);
    UNROLLED for (int row = 0; row < Rows; row++) {
      const Vector factor = splat(left.data[row * left.row_stride + k * left.column_stride]);
      UNROLLED for (int vector = 0; vector < Vectors; vector++) sums[row][vector] =
          add_product<Pairs>(sums[row][vector], factor, columns[vector]);
    }
  };
  Size k = 0;
  for (; k < ahead.count; k++) __builtin_prefetch(ahead.first + k * LINE_BYTES), step(k);
  _Pragma("GCC unroll 2") for (; k < depth; k++) step(k);
  if (accumulation == ADD)
    UNROLLED for (int row = 0; row < Rows; row++) UNROLLED for (int vector = 0; vector < Vectors; vector++)
        sums[row][vector] += load(out + row * out_stride + vector * LANES);
  UNROLLED for (int row = 0; row < Rows; row++) UNROLLED for (int vector = 0; vector < Vectors; vector++)
      store(out + row * out_stride + vector * LANES, sums[row][vector]);
}

// Calls `body` with the rows and the vectors of each tile across `columns`, as constants, and with its first column.
template <class Body>
INLINE void for_each_tile_across(Size rows, Size columns, Body body) {
  with_constant<TILE_ROWS>(rows, [&](auto height) __attribute__((always_inline)) {
    constexpr int Widest = tile_vectors(decltype(height)::value);
    for (Size column = 0; column < columns; column += Widest * LANES)
      with_constant<Widest>(ceil_div(columns - column, LANES),
                            [&](auto vectors) __attribute__((always_inline)) { body(height, vectors, column); });
  });
}

// The height of the next tile. Eight rows are two tiles of four, since a tile of two cannot keep the multipliers busy.
constexpr Size next_tile_rows(Size rows_left) {
  return rows_left <= TILE_ROWS ? rows_left : rows_left < 2 * TILE_ROWS ? rows_left / 2 : TILE_ROWS;
}

// out = left [rows, depth] @ right [depth, columns] in fp32, for operands that fit in cache.
// The rows of `right` and `out` must be padded to a whole number of vectors.
__attribute__((noinline)) inline void tile_matmul(float* out, Size out_stride, Accumulation accumulation,
                                                  StridedMatrix left, StridedMatrix right, Size rows, Size columns,
                                                  Size depth) {
  for (Size first = 0, height; first < rows; first += height) {
    height = next_tile_rows(rows - first);
    for_each_tile_across(height, columns, [&](auto rows, auto vectors, Size column) __attribute__((always_inline)) {
      multiply_tile<decltype(rows)::value, decltype(vectors)::value>(
          out + first * out_stride + column, out_stride, accumulation,
          {left.data + first * left.row_stride, left.row_stride, left.column_stride},
          {right.data + column, right.row_stride}, depth);
    });
  }
}
