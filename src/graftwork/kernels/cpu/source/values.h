// Arrays of fp32 or bf16. Either is read into vectors of fp32, and written from them.
#pragma once

#include "simd.h"

typedef uint16_t HalfWords __attribute__((vector_size(2 * LANES)));

// Rounds to the nearest bf16, with ties to even, and returns that as fp32.
INLINE Vector round_to_bfloat16(Vector values) {
  const Words bits = (Words)values;
  return values == values ? (Vector)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : splat(__builtin_nanf(""));
}

// Rounds both, and gives each lane one value of either.
INLINE Vector round_to_pairs(Vector low, Vector high) {
#if defined(__AVX512BF16__)
  const Integers places = lane_numbers(std::make_integer_sequence<int, LANES>{}) * 0x10001 + (LANES << 16);
  return (Vector)_mm512_permutexvar_epi16((__m512i)places, (__m512i)_mm512_cvtne2ps_pbh(high, low));
#else
  return (Vector)((Words)round_to_bfloat16(low) >> 16 | (Words)round_to_bfloat16(high));
#endif
}

// As with fp32, no memory past `count` values is touched, and the remaining lanes load as zero.
INLINE Vector load(const uint16_t* from, Size count) {
#if defined(__AVX512F__)
  const __m256i halves =
      count >= LANES ? _mm256_loadu_si256((const __m256i*)from) : _mm256_maskz_loadu_epi16((1u << count) - 1, from);
  return (Vector)((Words)_mm512_cvtepu16_epi32(halves) << 16);
#else
  HalfWords halves{};
  count >= LANES ? memcpy(&halves, from, sizeof halves) : memcpy(&halves, from, 2 * count);
#if defined(__AVX2__)
  return (Vector)((Words)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Vector)(__builtin_convertvector(halves, Words) << 16);
#endif
#endif
}

INLINE void store(uint16_t* to, Vector values, Size count) {
  const HalfWords halves = __builtin_convertvector((Words)round_to_bfloat16(values) >> 16, HalfWords);
#if defined(__AVX512F__)
  if (count < LANES) return _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)halves);
#endif
  count >= LANES ? memcpy(to, &halves, sizeof halves) : memcpy(to, &halves, 2 * count);
}

// Python passes this as two fields. A null one stands for an operand that is left out.
struct Values {
  char* data;
  Size item_bytes;

  INLINE explicit operator bool() const { return data; }
  INLINE Values operator+(Size count) const { return {data + count * item_bytes, item_bytes}; }
  INLINE bool is_bfloat16() const { return item_bytes == 2; }

  // The vector at `index` of an array that ends at `end`.
  INLINE Vector load(Size index, Size end) const {
    return is_bfloat16() ? ::load((const uint16_t*)data + index, end - index)
                         : ::load((const float*)data + index, end - index);
  }

  INLINE void store(Size index, Size end, Vector values) const {
    is_bfloat16() ? ::store((uint16_t*)data + index, values, end - index)
                  : ::store((float*)data + index, values, end - index);
  }
};

// Copies and scales `length` values, and pads the last vector with zeros.
INLINE void write_padded(float* to, Values from, Size length, float scale = 1) {
  for (Size k = 0; k < length; k += LANES) store(to + k, from.load(k, length) * scale);
}
