// The operands of a matmul. Every field is 8 bytes wide, in the order in which matmul.py packs them.
#pragma once

#include "tiles.h"

// Rows of activations. With an `index`, row i is row index[i] of `data`.
struct Rows {
  float* data;
  Size stride;
  const Size* index;

  INLINE float* operator[](Size row) const { return data + (index ? index[row] : row) * stride; }
};

// One weight matrix for each group of rows, stored in fp32, in bf16 or quantized. Strides are in bytes.
struct MatrixStack {
  const char* data;
  Size group_stride, row_stride, bits;
  // The next eight fields are for weights that are quantized to 4 or 8 bits.
  const float* levels;  // maps a byte of codes to its one or two unscaled values
  const char* scales;
  Size scale_group_stride, scale_row_stride, scale_bytes, columns_per_scale, first_column;
  Size has_zero_points;  // the low byte of each fp32 scale is then its zero point + 128
  const Size* slots;     // which matrix each group has; null if they are in the groups' order

  INLINE Size slot(Size group) const { return slots ? slots[group] : group; }

  INLINE const char* address(Size group, Size row, Size column) const {
    return data + slot(group) * group_stride + row * row_stride + (first_column + column) * bits / 8;
  }

  INLINE void prefetch_row(Size group, Size row, Size column, Size count) const {
    prefetch(address(group, row, column), count * bits / 8);
  }

  // Returns `count` values of a row in fp32. Weights in any other format are first converted into `buffer`.
  INLINE const float* read(Size group, Size row, Size column, Size count, float* buffer) const {
    if (bits == 32) return (const float*)address(group, row, column);
    if (bits == 16) {
      const uint16_t* from = (const uint16_t*)address(group, row, column);
      Size k = 0;
      for (; k + LANES <= count; k += LANES) store(buffer + k, load_bfloat16(from + k));
      for (; k < count; k++) buffer[k] = from_bits(uint32_t(from[k]) << 16);
    } else if (has_zero_points) {
      dequantize<true>(group, row, first_column + column, count, buffer);
    } else {
      dequantize<false>(group, row, first_column + column, count, buffer);
    }
    return buffer;
  }

 private:
  static INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
  }

  INLINE float scale(const char* row, Size index) const {
    if (has_zero_points) return from_bits(((const uint32_t*)row)[index] & ~255u);
    if (scale_bytes == 4) return ((const float*)row)[index];
    if (scale_bytes == 2) return from_bits(uint32_t(((const uint16_t*)row)[index]) << 16);
    const uint32_t exponent = (uint8_t)row[index];
    return exponent == 0 ? 0x1p-127f : exponent == 255 ? __builtin_nanf("") : from_bits(exponent << 23);
  }

  // Looks up the LANES unscaled values that LANES / 2 bytes of codes stand for.
  INLINE Vector lookup_4bit(const uint8_t* codes) const {
    typedef double Pairs __attribute__((vector_size(4 * LANES)));
    Pairs pairs;
    UNROLLED for (int byte = 0; byte < LANES / 2; byte++) {
      double pair;
      memcpy(&pair, levels + 2 * codes[byte], 8);
      pairs[byte] = pair;
    }
    return (Vector)pairs;
  }

  template <bool HasZeroPoints>
  void dequantize(Size group, Size row, Size first, Size count, float* to) const {
    const uint8_t* codes = (const uint8_t*)data + slot(group) * group_stride + row * row_stride;
    const char* row_scales = scales + slot(group) * scale_group_stride + row * scale_row_stride;
    for (Size column = first, index = first / columns_per_scale; column < first + count; index++) {
      const float factor = scale(row_scales, index);
      const float zero = HasZeroPoints ? int(((const uint32_t*)row_scales)[index] & 255) - 128 : 0;
      const Size end = std::min(first + count, (index + 1) * columns_per_scale);
      if (bits == 4 && column % 2 == 0)
        for (; column + LANES <= end; column += LANES)
          store(to + column - first, (lookup_4bit(codes + column / 2) - zero) * factor);
      for (; column < end; column++) {
        const float level = bits == 8 ? levels[codes[column]] : levels[2 * codes[column / 2] + column % 2];
        to[column - first] = factor * (level - zero);
      }
    }
  }
};

// Consecutive ranges of rows, such as one for each expert. Each range is multiplied by its own matrix.
struct RowGroups {
  Size rows, count;
  const int32_t* ends;  // null if there is only one group

  INLINE Size first(Size group) const { return group ? ends[group - 1] : 0; }
  INLINE Size last(Size group) const { return ends ? ends[group] : rows; }
};
