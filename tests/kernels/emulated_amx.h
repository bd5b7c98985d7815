// Plain C++ in place of the AMX instructions that amx.h uses. It is included before every source by `make test-amx`.
// It aborts where the processor would fault, or where a tile is not of the one shape that this emulates.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

#ifndef __AMX_BF16__
#define __AMX_BF16__ 1
#endif

namespace emulated_amx {

inline thread_local uint32_t tiles[8][16][16];
inline thread_local bool is_configured = false;

inline auto& tile(int number) {
  if (!is_configured) abort();
  return tiles[number];
}

// Byte 0 is the palette, each tile's bytes in a row start at byte 16, and its rows at byte 48. All else must be zero.
inline void configure(const void* config) {
  uint8_t expected[64] = {1};
  for (int number = 0; number < 8; number++) expected[16 + 2 * number] = 64, expected[48 + number] = 16;
  if (memcmp(config, expected, 64)) abort();
  is_configured = true;
}

inline void load(int number, const void* from, int64_t stride) {
  for (int row = 0; row < 16; row++) memcpy(tile(number)[row], (const char*)from + row * stride, 64);
}

inline void store(int number, void* to, int64_t stride) {
  for (int row = 0; row < 16; row++) memcpy((char*)to + row * stride, tile(number)[row], 64);
}

// The even and the odd products of one instruction are summed apart, and then added to the output.
inline void multiply(int out, int left, int right) {
  const auto low = [](__m512i pairs) { return (__m512)_mm512_slli_epi32(pairs, 16); };
  const auto high = [](__m512i pairs) { return (__m512)_mm512_and_si512(pairs, _mm512_set1_epi32(-65536)); };
  for (int row = 0; row < 16; row++) {
    __m512 even{}, odd{};
    for (int word = 0; word < 16; word++) {
      const __m512i a = _mm512_set1_epi32(tile(left)[row][word]), b = _mm512_loadu_si512(tile(right)[word]);
      even = _mm512_fmadd_ps(low(a), low(b), even), odd = _mm512_fmadd_ps(high(a), high(b), odd);
    }
    _mm512_storeu_ps(tile(out)[row], _mm512_loadu_ps(tile(out)[row]) + (even + odd));
  }
}

}  // namespace emulated_amx

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig emulated_amx::configure
#define _tile_release() (emulated_amx::is_configured = false)
#define _tile_loadd emulated_amx::load
#define _tile_stored emulated_amx::store
#define _tile_zero(number) memset(emulated_amx::tile(number), 0, sizeof emulated_amx::tiles[0])
#define _tile_dpbf16ps emulated_amx::multiply
