// Copies pieces of a matmul's operands into the layout and the number format that its tiles read.
// A packed word has 4 bytes: one fp32 value, or two bf16 values that are neighbours along the depth.
#pragma once

#include "operands.h"
#include "tiles.h"

constexpr Size PIECE_COLUMNS = MAX_TILE_VECTORS * LANES, PIECE_WORDS = 128;

enum Arithmetic {
  FLOAT32,
  WIDENED_BFLOAT16,  // the operands are rounded to bf16, and multiplied as fp32
  PAIRED_BFLOAT16,   // the processor multiplies bf16 itself
};

#if defined(__AMX_BF16__)
constexpr Size DEPTH_UNIT = 32;  // an AMX tile is this deep, so pieces are padded to it with zeros
#else
constexpr Size DEPTH_UNIT = 2;
#endif

constexpr Size packed_words(Arithmetic arithmetic, Size depth) {
  return arithmetic == PAIRED_BFLOAT16 ? round_up(depth, DEPTH_UNIT) / 2 : depth;
}

// Loads the first `bytes` of a vector. The rest is zero.
INLINE Vector load_bytes(const char* from, Size bytes) {
  if (bytes >= Size(sizeof(Vector))) return load((const float*)from);
#if defined(__AVX512F__)
  return (Vector)_mm512_maskz_loadu_epi8((uint64_t(1) << bytes) - 1, from);
#else
  if (bytes % 4 == 0) return load((const float*)from, bytes / 4);
  Vector words{};
  memcpy(&words, from, bytes);
  return words;
#endif
}

// Packs `depth` values of one row of the left operand.
template <Arithmetic A>
INLINE void pack_left(float* to, Values from, Size depth) {
  if constexpr (A != PAIRED_BFLOAT16) return write_padded(to, from, depth);
  for (Size word = 0; 2 * word < depth; word += LANES)
    store(to + word, load_bytes(from.data + 4 * word, 2 * depth - 4 * word));
}

// Part of a right operand: `columns` output columns from `column` on, and `depth` steps from `first` on.
struct Piece {
  const MatrixStack& right;
  Size group, column, columns, first, depth;
};

// Writes the values of LANES columns at the depths k and k + 1, where k is even.
template <Arithmetic A>
INLINE void put_values(float* to, Size k, Vector even, Vector odd) {
  if constexpr (A == PAIRED_BFLOAT16) {
    store(to + k / 2 * PIECE_COLUMNS, round_to_pairs(even, odd));
  } else {
    store(to + k * PIECE_COLUMNS, A == FLOAT32 ? even : round_to_bfloat16(even));
    store(to + (k + 1) * PIECE_COLUMNS, A == FLOAT32 ? odd : round_to_bfloat16(odd));
  }
}

// The same for two bf16 values in each word.
template <Arithmetic A>
INLINE void put_pairs(float* to, Size k, Vector pairs) {
  if constexpr (A == PAIRED_BFLOAT16) return store(to + k / 2 * PIECE_COLUMNS, pairs);
  put_values<FLOAT32>(to, k, (Vector)((Words)pairs << 16), (Vector)((Words)pairs & 0xffff0000));
}

// Reads `bytes` of LANES rows, and gives `put` each square block of words, transposed, with its offset in the rows.
template <class Row, class Put>
INLINE void transpose_words(Row row, Size bytes, Put put) {
  for (Size at = 0; at < bytes; at += sizeof(Vector)) {
    Vector block[LANES];
    if (bytes - at >= Size(sizeof(Vector)))
      UNROLLED for (int index = 0; index < LANES; index++) block[index] = load((const float*)(row(index) + at));
    else
      UNROLLED for (int index = 0; index < LANES; index++) block[index] = load_bytes(row(index) + at, bytes - at);
    transpose(block);
    put(at, block);
  }
}

// Writes `depth` values of each of LANES rows as columns. `between` is called after each block.
template <Arithmetic A, class Row, class Between>
INLINE void write_transposed(float* to, Row row, Size item_bytes, Size depth, Between between) {
  if (item_bytes == 2)
    transpose_words(row, 2 * depth, [&](Size at, const Vector(&block)[LANES]) __attribute__((always_inline)) {
      UNROLLED for (int word = 0; word < LANES; word++) put_pairs<A>(to, at / 2 + 2 * word, block[word]);
      between();
    });
  else
    transpose_words(row, 4 * depth, [&](Size at, const Vector(&block)[LANES]) __attribute__((always_inline)) {
      UNROLLED for (int k = 0; k < LANES; k += 2) put_values<A>(to, at / 4 + k, block[k], block[k + 1]);
      between();
    });
}

// For 4-bit weights. The codes are transposed eight to a word, so that each lane then has one column and its scale.
template <Arithmetic A, class Row, class Between>
INLINE void write_transposed_codes(float* to, Row row, const Piece& piece, Size at, Between between) {
  const MatrixStack& right = piece.right;
  const LevelTable table(right.levels);
  const char* const scales = right.scales_of(piece.group, piece.column + at);
  const Size last_lane = std::min<Size>(LANES, piece.columns - at) - 1;
  Size index = right.scale_index(piece.first);
  Size next_group = index * right.columns_per_scale - right.first_column - piece.first;  // the depth at which it starts
  Vector scale{}, zero{};
  transpose_words(row, ceil_div(piece.depth, 2), [&](Size offset, const Vector(&block)[LANES]) {
    for (Size k = 2 * offset, word = 0; word < LANES && k < piece.depth; k += 8, word++) {
      if (k >= next_group) {
        Words stored;
        UNROLLED for (int lane = 0; lane < LANES; lane++) stored[lane] =
            right.stored_scale(scales + std::min<Size>(lane, last_lane) * right.scale_row_stride, index);
        scale = right.decode_scales(stored), zero = right.decode_zero_points(stored);
        index++, next_group += right.columns_per_scale;
      }
      const auto value = [&](int code) { return (table[(Words)block[word] >> 4 * code] - zero) * scale; };
      UNROLLED for (int code = 0; code < 8; code += 2) put_values<A>(to, k + code, value(code), value(code + 1));
    }
    between();
  });
}

// Packs a piece of a right operand [columns, depth] as [words, PIECE_COLUMNS], and meanwhile prefetches `lines`.
template <Arithmetic A>
void pack_transposed(float* packed, const Piece& piece, Prefetcher& prefetcher, Size lines) {
  const MatrixStack& right = piece.right;
  const Size blocks = ceil_div(piece.columns, LANES) * ceil_div(piece.depth * right.bits, 8 * sizeof(Vector));
  const auto between = [&, share = ceil_div(lines, blocks)]() __attribute__((always_inline)) { prefetcher.issue(share); };
  const bool has_whole_words =
      right.bits == 4 && (right.first_column + piece.first) % 8 == 0 && right.columns_per_scale % 8 == 0;
  for (Size at = 0; at < piece.columns; at += LANES) {
    const Size last = std::min<Size>(LANES, piece.columns - at) - 1;
    const char* first_row = right.address(piece.group, piece.column + at, piece.first);
    Size stride = right.row_stride, item_bytes = right.bits / 8;
    alignas(64) float dequantized[LANES][2 * PIECE_WORDS + LANES];
    if (right.bits < 16 && !has_whole_words) {
      for (Size index = 0; index <= last; index++)
        right.read(piece.group, piece.column + at + index, piece.first, piece.depth, dequantized[index]);
      first_row = (const char*)dequantized, stride = sizeof dequantized[0], item_bytes = 4;
    }
    const auto row = [=](Size index) { return first_row + std::min(index, last) * stride; };  // spare lanes repeat
    if (has_whole_words)
      write_transposed_codes<A>(packed + at, row, piece, at, between);
    else
      write_transposed<A>(packed + at, row, item_bytes, piece.depth, between);
  }
}

// The same for a right operand [depth, columns].
template <Arithmetic A>
void pack_rows(float* packed, const Piece& piece) {
  alignas(64) float buffers[2][PIECE_COLUMNS + LANES];
  const auto row = [&](Size k) {
    return piece.right.read(piece.group, piece.first + k, piece.column, piece.columns, buffers[k % 2]);
  };
  for (Size k = 0; k < piece.depth; k += 2) {
    const Values even = row(k), odd = k + 1 < piece.depth ? row(k + 1) : Values{};
    for (Size at = 0; at < piece.columns; at += LANES)
      put_values<A>(packed + at, k, even.load(at, piece.columns), odd ? odd.load(at, piece.columns) : Vector{});
  }
}
