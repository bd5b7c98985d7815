// SIMD vectors of fp32, as wide as the instruction set that the library is compiled for.
// The compiler fuses no multiplication with an addition by itself, so a formula gives the same bits wherever it stands.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int LANES = 4, REGISTERS = 32;
#else
#error "the processor has neither AVX2 nor NEON"
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

using Size = int64_t;
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

constexpr Size ceil_div(Size size, Size unit) { return (size + unit - 1) / unit; }
constexpr Size round_up(Size size, Size unit) { return ceil_div(size, unit) * unit; }

INLINE Vector splat(float value) { return value - Vector{}; }

INLINE Vector load(const float* from) {
  Vector values;
  memcpy(&values, from, sizeof values);
  return values;
}

INLINE void store(float* to, Vector values) { memcpy(to, &values, sizeof values); }

// a * b + c, rounded once.
INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return vfmaq_f32(c, a, b);
#endif
}

template <int... Lane>
INLINE Integers lane_numbers(std::integer_sequence<int, Lane...>) {
  return Integers{Lane...};
}

// A mask of the first `count` lanes.
INLINE Integers first_lanes(Size count) {
  return lane_numbers(std::make_integer_sequence<int, LANES>{}) < int32_t(std::min<Size>(count, LANES));
}

// The masked load and store touch no memory past `count` values. The remaining lanes load as zero.
INLINE Vector load(const float* from, Size count) {
  if (count >= LANES) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#else
  Vector values{};
  memcpy(&values, from, 4 * count);
  return values;
#endif
}

INLINE void store(float* to, Vector values, Size count) {
  if (count >= LANES) return store(to, values);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, values);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(to, (__m256i)first_lanes(count), values);
#else
  memcpy(to, &values, 4 * count);
#endif
}

// Lane i of the result is lane `Pick(i)` of the concatenation of a and b.
template <int (*Pick)(int), int... Lane>
INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick(Lane)...);
#else
  return __builtin_shuffle(a, b, Integers{Pick(Lane)...});
#endif
}

template <int (*Pick)(int)>
INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, LANES>{});
}

// Patterns that work within each quad, which is four neighbouring lanes, and one that moves whole quads.
template <int First>
constexpr int interleave_lanes(int lane) {
  return lane / 4 * 4 + First + lane % 4 / 2 + lane % 2 * LANES;
}
template <int First>
constexpr int interleave_pairs(int lane) {
  return lane / 4 * 4 + First + lane % 2 + lane % 4 / 2 * LANES;
}
template <int First>
constexpr int every_other_quad(int lane) {
  return (lane / 4 * 2 + First) * 4 + lane % 4;
}

// Transposes a square block in registers: first each 4 x 4 block, and then the arrangement of those blocks.
INLINE void transpose(Vector (&rows)[LANES]) {
  UNROLLED for (int first = 0; first < LANES; first += 4) {
    Vector* const quad = rows + first;
    const Vector low[] = {shuffle<interleave_lanes<0>>(quad[0], quad[1]),
                          shuffle<interleave_lanes<0>>(quad[2], quad[3])};
    const Vector high[] = {shuffle<interleave_lanes<2>>(quad[0], quad[1]),
                           shuffle<interleave_lanes<2>>(quad[2], quad[3])};
    quad[0] = shuffle<interleave_pairs<0>>(low[0], low[1]), quad[1] = shuffle<interleave_pairs<2>>(low[0], low[1]);
    quad[2] = shuffle<interleave_pairs<0>>(high[0], high[1]), quad[3] = shuffle<interleave_pairs<2>>(high[0], high[1]);
  }
  UNROLLED for (int round = 4; round < LANES; round *= 2) {
    Vector moved[LANES];
    UNROLLED for (int index = 0; index < LANES / 2; index++) {
      const int first = index / 4 * 8 + index % 4;
      moved[index] = shuffle<every_other_quad<0>>(rows[first], rows[first + 4]);
      moved[index + LANES / 2] = shuffle<every_other_quad<1>>(rows[first], rows[first + 4]);
    }
    UNROLLED for (int row = 0; row < LANES; row++) rows[row] = moved[row];
  }
}

template <int Distance>
constexpr int swap_lanes(int lane) {
  return lane ^ Distance;
}

// Combines all lanes, as a balanced tree.
template <int Distance = LANES / 2, class Combine>
INLINE float reduce(Vector values, Combine combine) {
  values = combine(values, shuffle<swap_lanes<Distance>>(values, values));
  if constexpr (Distance > 1) return reduce<Distance / 2>(values, combine);
  return values[0];
}

INLINE float sum(Vector values) {
  return reduce(values, [](Vector a, Vector b) { return a + b; });
}

INLINE Vector maximum(Vector a, Vector b) { return a > b ? a : b; }

INLINE float horizontal_max(Vector values) {
  return reduce(values, [](Vector a, Vector b) { return maximum(a, b); });
}

// e^x as 2^n times a Taylor series, accurate to 2e-7. NaN stays NaN. Below x = -80 it returns 0, to avoid denormals.
INLINE Vector vector_exp(Vector x) {
  constexpr float ROUNDER = 0x1.8p23f, LOG2_E = 1.44269504f, LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 1.42860682e-6f;
  const Integers underflows = x < -80.f;
  x = underflows ? Vector{} : x > 88.f ? splat(88.f) : x;
  const Vector shifted = multiply_add(x, splat(LOG2_E), splat(ROUNDER)), n = shifted - ROUNDER;
  const Vector remainder = multiply_add(n, splat(-LN2_LOW), multiply_add(n, splat(-LN2_HIGH), x));
  Vector series = splat(1.f / 5040);
  UNROLLED for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series =
      multiply_add(series, remainder, splat(term));
  const Vector power = (Vector)((((Integers)shifted - (Integers)splat(ROUNDER)) + 127) << 23);
  return underflows ? Vector{} : series * power;
}

INLINE Vector sigmoid(Vector x) { return 1.f / (1.f + vector_exp(-x)); }

// Calls `body` with `value`, from 1 to Max, as a compile-time constant, so that tiles of that size stay in registers.
template <int Max, class Body>
INLINE void with_constant(Size value, Body&& body) {
  if constexpr (Max > 1)
    if (value < Max) return with_constant<Max - 1>(value, body);
  body(std::integral_constant<int, Max>{});
}
