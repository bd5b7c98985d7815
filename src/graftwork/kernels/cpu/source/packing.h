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
constexpr bool uses_amx(Arithmetic arithmetic) { return arithmetic == PAIRED_BFLOAT16; }
#else
constexpr bool uses_amx(Arithmetic) { return false; }
#endif

// An AMX tile is 16 words deep, so its pieces are padded with zeros.
constexpr Size packed_words(Arithmetic arithmetic, Size depth) {
  return uses_amx(arithmetic) ? round_up(depth, 32) / 2 : arithmetic == PAIRED_BFLOAT16 ? ceil_div(depth, 2) : depth;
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

// Packs `depth` values of one row of the left operand, padded with zeros to a multiple of 2 * LANES.
template <Arithmetic A>
INLINE void pack_left(float* to, Values from, Size depth) {
  if constexpr (A != PAIRED_BFLOAT16) {
    store(to + round_up(depth, 2 * LANES) - LANES, Vector{});
    return write_padded(to, from, depth);
  }
  for (Size word = 0; 2 * word < depth; word += LANES)
    store(to + word, load_bytes(from.data + 4 * word, 2 * depth - 4 * word));
}

// Part of a right operand: `columns` output columns from `column` on, and `depth` steps from `first` on.
struct Piece {
  const MatrixStack& right;
  Size group, column, columns, first, depth;
};

// Takes the words of LANES columns, in the order of their depth, and writes them as [words, PIECE_COLUMNS].
// The readers below give their words to this, or to any other class with the same two methods.
struct PackedWriter {
  float* to;

  INLINE void put(int word, Vector columns) const { store(to + word * PIECE_COLUMNS, columns); }
  INLINE void advance(int words) { to += words * PIECE_COLUMNS; }
};

// Gives a sink the values at the depths k and k + 1, counted from where it last advanced.
template <Arithmetic A, class Sink>
INLINE void put_values(Sink& sink, int k, Vector even, Vector odd) {
  if constexpr (A == PAIRED_BFLOAT16) return sink.put(k / 2, round_to_pairs(even, odd));
  sink.put(k, A == FLOAT32 ? even : round_to_bfloat16(even));
  sink.put(k + 1, A == FLOAT32 ? odd : round_to_bfloat16(odd));
}

// The same for two bf16 values in each word.
template <Arithmetic A, class Sink>
INLINE void put_pairs(Sink& sink, int k, Vector pairs) {
  if constexpr (A == PAIRED_BFLOAT16) return sink.put(k / 2, pairs);
  put_values<FLOAT32>(sink, k, (Vector)((Words)pairs << 16), (Vector)((Words)pairs & 0xffff0000));
}

template <Arithmetic A, class Sink>
INLINE void advance(Sink& sink, int depth) {
  sink.advance(A == PAIRED_BFLOAT16 ? depth / 2 : depth);
}

// Reads `bytes` of LANES rows, and gives `put` each square block of words, transposed.
template <class Row, class Put>
INLINE void transpose_words(Row row, Size bytes, Put put) {
  for (Size at = 0; at < bytes; at += sizeof(Vector)) {
    Vector block[LANES];
    if (bytes - at >= Size(sizeof(Vector)))
      UNROLLED for (int index = 0; index < LANES; index++) block[index] = load((const float*)row(index, at));
    else
      UNROLLED for (int index = 0; index < LANES; index++) block[index] = load_bytes(row(index, at), bytes - at);
    transpose(block);
    put(block);
  }
}

// Reads `depth` values of each of LANES rows as columns, padded with zeros to a whole block. Calls `between` after
// each.
template <Arithmetic A, class Sink, class Row, class Between>
INLINE void read_transposed(Sink& sink, Row row, Size item_bytes, Size depth, Between between) {
  if (item_bytes == 2)
    transpose_words(row, 2 * depth, [&](const Vector(&block)[LANES]) __attribute__((always_inline)) {
      UNROLLED for (int word = 0; word < LANES; word++) put_pairs<A>(sink, 2 * word, block[word]);
      advance<A>(sink, 2 * LANES), between();
    });
  else
    transpose_words(row, 4 * depth, [&](const Vector(&block)[LANES]) __attribute__((always_inline)) {
      UNROLLED for (int k = 0; k < LANES; k += 2) put_values<A>(sink, k, block[k], block[k + 1]);
      advance<A>(sink, LANES), between();
    });
}

// Rows that are `stride` bytes apart, which are asked for in their order.
struct StridedRows {
  const char* first;
  Size stride;
  const char* latest = nullptr;

  INLINE const char* operator()(int index, Size offset) {
    latest = index ? latest + stride : first + offset;
    asm("" : "+r"(latest));  // or else GCC computes every row's address ahead, and runs out of registers
    return latest;
  }
};

// For 4-bit weights. The codes are transposed eight to a word, so that each lane then has one column and its scale.
template <Arithmetic A, class Sink, class Between>
INLINE void read_transposed_codes(Sink& sink, StridedRows rows, const Piece& piece, Between between) {
  const MatrixStack right = piece.right;
  const LevelTable table(right.levels);
  const Size index = right.scale_index(piece.first), depth = piece.depth;
  const char* scales = right.scales_of(piece.group, piece.column) + index * right.scale_bytes;
  Size k = 0, next_scale = index * right.columns_per_scale - right.first_column - piece.first;  // at this depth
  Vector scale{}, offset{};
  transpose_words(rows, ceil_div(depth, 2), [&](const Vector(&block)[LANES]) __attribute__((always_inline)) {
    for (int word = 0; word < LANES && k < depth; word++, k += 8) {
      if (k >= next_scale) {
        const Words stored = right.gather_scales(scales);
        scale = right.decode_scales(stored), offset = -right.decode_zero_points(stored) * scale;  // which is exact
        scales += right.scale_bytes, next_scale += right.columns_per_scale;
      }
      const auto value = [&](int code) { return multiply_add(table[(Words)block[word] >> 4 * code], scale, offset); };
      UNROLLED for (int code = 0; code < 8; code += 2) put_values<A>(sink, code, value(code), value(code + 1));
      advance<A>(sink, 8);
    }
    between();
  });
}

constexpr Size COPIED_DEPTH = 128;

inline void copy_columns(float (&to)[LANES][COPIED_DEPTH + LANES], const Piece& piece, Size first, Size depth) {
  for (Size lane = 0; lane < LANES; lane++)
    if (lane < piece.columns)
      write_padded(to[lane], piece.right.read(piece.group, piece.column + lane, piece.first + first, depth, to[lane]),
                   depth);
    else
      std::fill_n(to[lane], depth, 0.f);
}

// Reads the first LANES columns of a piece of a right operand [columns, depth], and meanwhile prefetches `lines`.
template <Arithmetic A, class Sink>
INLINE void read_columns(Sink& sink, const Piece& piece, Prefetcher& prefetcher, Size lines) {
  const MatrixStack& right = piece.right;
  const Size share = ceil_div(lines, ceil_div(piece.depth * right.bits, 8 * sizeof(Vector)));
  const auto between = [&]() __attribute__((always_inline)) { prefetcher.issue(share); };
  const StridedRows stored{right.address(piece.group, piece.column, piece.first), right.row_stride};
  const bool is_full = piece.columns >= LANES, in_place = is_full && right.bits >= 16;
  if (is_full && right.bits == 4 && (right.first_column + piece.first) % 8 == 0 && right.columns_per_scale % 8 == 0)
    return read_transposed_codes<A>(sink, stored, piece, between);

  // Any other format, and the last few columns, are first copied as fp32.
  alignas(64) float copies[LANES][COPIED_DEPTH + LANES];
  for (Size done = 0, depth; done < piece.depth; done += depth) {
    depth = in_place ? piece.depth : std::min(COPIED_DEPTH, piece.depth - done);
    if (!in_place) copy_columns(copies, piece, done, depth);
    const StridedRows rows = in_place ? stored : StridedRows{(const char*)copies, sizeof copies[0]};
    read_transposed<A>(sink, rows, in_place ? right.bits / 8 : 4, depth, between);
  }
}

// Packs a piece of a right operand [columns, depth], and meanwhile prefetches `lines`.
template <Arithmetic A>
void pack_transposed(float* packed, Piece piece, Prefetcher& prefetcher, Size lines) {
  const Size share = ceil_div(lines, ceil_div(piece.columns, LANES));
  for (; piece.columns > 0; packed += LANES, piece.column += LANES, piece.columns -= LANES) {
    PackedWriter writer{packed};
    read_columns<A>(writer, piece, prefetcher, share);
  }
}

// The same for a right operand [depth, columns].
template <Arithmetic A>
void pack_rows(float* packed, const Piece& piece) {
  if (piece.right.bits == 16 && piece.columns == PIECE_COLUMNS && piece.depth % 2 == 0) {  // the usual case, made lean
    const char* row = piece.right.address(piece.group, piece.first, piece.column);
    const Size stride = piece.right.row_stride;
    for (Size k = 0; k < piece.depth; k += 2, row += 2 * stride)
      UNROLLED for (int at = 0; at < PIECE_COLUMNS; at += LANES) {
        PackedWriter writer{packed + at};
        advance<A>(writer, k);
        const Vector even = load((const uint16_t*)row + at, LANES),
                     odd = load((const uint16_t*)(row + stride) + at, LANES);
        put_pairs<A>(writer, 0, (Vector)((Words)even >> 16 | (Words)odd));
      }
    return;
  }
  alignas(64) float buffers[2][PIECE_COLUMNS + LANES];
  const auto row = [&](Size k) {
    return piece.right.read(piece.group, piece.first + k, piece.column, piece.columns, buffers[k % 2]);
  };
  for (Size k = 0; k < piece.depth; k += 2) {
    const Values even = row(k), odd = k + 1 < piece.depth ? row(k + 1) : Values{};
    for (Size at = 0; at < piece.columns; at += LANES) {
      PackedWriter writer{packed + at};
      advance<A>(writer, k);
      put_values<A>(writer, 0, even.load(at, piece.columns), odd ? odd.load(at, piece.columns) : Vector{});
    }
  }
}
