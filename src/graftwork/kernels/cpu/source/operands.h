// The operands of a matmul, as matmul.py passes them.
#pragma once

#include "values.h"

// Rows of activations. With an `index`, row i is row index[i] of the array.
struct Rows {
  Values values;
  Size stride;
  const Size* index;

  INLINE Values operator[](Size row) const { return values + (index ? index[row] : row) * stride; }
};

// Consecutive ranges of rows, such as one for each expert. Each range is multiplied by its own matrix.
struct RowGroups {
  Size rows, count;
  const int32_t* ends;  // null if there is only one group

  INLINE Size first(Size group) const { return group ? ends[group - 1] : 0; }
  INLINE Size last(Size group) const { return ends ? ends[group] : rows; }
};

// In a batch that mixes adapters, the rows of one of them.
struct RowFilter {
  const Size* adapters;  // of each row; null lets every row pass
  Size adapter;

  INLINE bool passes(Size row) const { return !adapters || adapters[row] == adapter; }

  // Calls `body` with the bounds of each run of rows in [first, last) that pass.
  template <class Body>
  INLINE void for_each_run(Size first, Size last, Body body) const {
    for (Size end; first < last; first = end + 1) {
      for (end = adapters ? first : last; end < last && passes(end);) end++;
      if (end > first) body(first, end);
    }
  }

  INLINE bool passes_any(Size first, Size last) const {
    while (first < last && !passes(first)) first++;
    return first < last;
  }
};

// One weight matrix for each group of rows, stored in fp32, in bf16 or quantized. Strides are in bytes.
struct MatrixStack {
  const char* data;
  Size group_stride, row_stride, bits;
  // The next eight fields are for weights that are quantized to 4 or 8 bits.
  const float* levels;  // the unscaled value of each code
  const char* scales;
  Size scale_group_stride, scale_row_stride, scale_bytes, columns_per_scale, first_column;
  Size has_zero_points;  // the low byte of each fp32 scale is then its zero point + 128
  const Size* slots;     // which matrix each group has; null if they are in the groups' order

  INLINE Size slot(Size group) const { return slots ? slots[group] : group; }

  INLINE const char* address(Size group, Size row, Size column) const {
    return data + slot(group) * group_stride + row * row_stride + (first_column + column) * bits / 8;
  }

  INLINE const char* scales_of(Size group, Size row) const {
    return scales + slot(group) * scale_group_stride + row * scale_row_stride;
  }

  INLINE Size scale_index(Size column) const { return (first_column + column) / columns_per_scale; }

  // `stored` holds a scale's bytes in each lane.
  INLINE Vector decode_scales(Words stored) const {
    if (scale_bytes == 4) return (Vector)(has_zero_points ? stored & ~255u : stored);
    if (scale_bytes == 2) return (Vector)(stored << 16);
    return stored == 0 ? splat(0x1p-127f) : stored == 255 ? splat(__builtin_nanf("")) : (Vector)(stored << 23);
  }

  INLINE Vector decode_zero_points(Words stored) const {
    return has_zero_points ? __builtin_convertvector((Integers)(stored & 255) - 128, Vector) : Vector{};
  }

  // The scale at `first`, and those below it in the next rows.
  INLINE Words gather_scales(const char* first) const {
    const auto gather = [&](auto* scale) __attribute__((always_inline)) {
      Words stored;
      UNROLLED for (int lane = 0; lane < LANES; lane++) stored[lane] =
          *decltype(scale)(first + lane * scale_row_stride);
      return stored;
    };
    return scale_bytes == 4   ? gather((uint32_t*)first)
           : scale_bytes == 2 ? gather((uint16_t*)first)
                              : gather((uint8_t*)first);
  }

  INLINE uint32_t stored_scale(const char* row, Size index) const {
    return scale_bytes == 4   ? ((const uint32_t*)row)[index]
           : scale_bytes == 2 ? ((const uint16_t*)row)[index]
                              : uint8_t(row[index]);
  }

  // Returns `count` values of a row. Quantized ones are first written to `buffer`, which needs a vector of spare room.
  INLINE Values read(Size group, Size row, Size column, Size count, float* buffer) const {
    if (bits >= 16) return {(char*)address(group, row, column), bits / 8};
    dequantize(group, row, first_column + column, count, buffer);
    return {(char*)buffer, 4};
  }

 private:
  void dequantize(Size group, Size row, Size first, Size count, float* to) const;
};

// The 16 levels of a 4-bit format, in registers.
class LevelTable {
 public:
  explicit LevelTable(const float* levels) { memcpy(parts_, levels, sizeof parts_); }

  // Only the low four bits of each code count.
  INLINE Vector operator[](Words codes) const {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)codes, parts_[0]);
#elif defined(__AVX2__)
    const __m256 low = _mm256_permutevar8x32_ps(parts_[0], (__m256i)codes);
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(parts_[1], (__m256i)codes), (__m256)(codes << 28));
#else
    Vector values;
    UNROLLED for (int lane = 0; lane < LANES; lane++) values[lane] = ((const float*)parts_)[codes[lane] & 15];
    return values;
#endif
  }

 private:
  Vector parts_[16 / LANES];
};

inline void MatrixStack::dequantize(Size group, Size row, Size first, Size count, float* to) const {
  const uint8_t* codes = (const uint8_t*)data + slot(group) * group_stride + row * row_stride;
  const LevelTable table(levels);
  const Words lanes = (Words)lane_numbers(std::make_integer_sequence<int, LANES>{});
  for (Size column = first, index = first / columns_per_scale; column < first + count; index++) {
    const Words stored = Words{} + stored_scale(scales_of(group, row), index);
    const Vector scale = decode_scales(stored), zero = decode_zero_points(stored);
    const Size end = std::min(first + count, (index + 1) * columns_per_scale);
    if (bits == 4 && column % 2 == 0)
      for (; column + LANES <= end; column += LANES) {
        uint32_t words[2] = {};  // of eight codes each
        memcpy(words, codes + column / 2, LANES / 2);
        const Words spread = lanes < 8 ? Words{} + words[0] : Words{} + words[1];
        store(to + column - first, (table[spread >> lanes % 8 * 4] - zero) * scale);
      }
    for (; column < end; column++) {
      const float level = levels[bits == 8 ? codes[column] : codes[column / 2] >> column % 2 * 4 & 15];
      to[column - first] = (level - zero[0]) * scale[0];
    }
  }
}
