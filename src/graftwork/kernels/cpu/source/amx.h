// bf16 products on Intel's matrix unit (AMX). Every tile register holds 16 rows of 16 words.
// One instruction adds 32 steps of the depth, and pieces start at multiples of 32, so any number of rows gives one
// order.
#pragma once

#include "packing.h"

constexpr Size AMX_ROWS = 16;

#if defined(__AMX_BF16__)

// The tile registers are configured while one of these exists.
class AmxScope {
 public:
  AmxScope() { _tile_loadconfig(&CONFIG); }
  ~AmxScope() { _tile_release(); }

 private:
  struct alignas(64) Config {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config CONFIG = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

// Up to 16 rows of `sums` [rows, PIECE_COLUMNS] from `left` [16, PIECE_WORDS] and `right` [words, PIECE_COLUMNS].
inline void multiply_on_amx(float* sums, bool accumulates, const float* left, const float* right, Size rows,
                            Size words) {
  constexpr Size STRIDE = 4 * PIECE_COLUMNS;
  alignas(64) float whole[AMX_ROWS * PIECE_COLUMNS];  // a tile is stored whole, which must not touch later rows' sums
  float* const out = rows < AMX_ROWS ? whole : sums;
  if (accumulates && out == whole) memcpy(whole, sums, rows * STRIDE);
  asm volatile("" ::"r"(out), "r"(left), "r"(right) : "memory");  // GCC does not know that tile loads read memory
  if (accumulates) {
    _tile_loadd(0, out, STRIDE);
    _tile_loadd(1, out + 16, STRIDE);
    _tile_loadd(2, out + 32, STRIDE);
    _tile_loadd(3, out + 48, STRIDE);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (Size word = 0; word < words; word += 16, right += 16 * PIECE_COLUMNS) {
    _tile_loadd(4, left + word, 4 * PIECE_WORDS);
    _tile_loadd(5, right, STRIDE);
    _tile_dpbf16ps(0, 4, 5);
    _tile_loadd(6, right + 16, STRIDE);
    _tile_dpbf16ps(1, 4, 6);
    _tile_loadd(7, right + 32, STRIDE);
    _tile_dpbf16ps(2, 4, 7);
    _tile_loadd(5, right + 48, STRIDE);
    _tile_dpbf16ps(3, 4, 5);
  }
  _tile_stored(0, out, STRIDE);
  _tile_stored(1, out + 16, STRIDE);
  _tile_stored(2, out + 32, STRIDE);
  _tile_stored(3, out + 48, STRIDE);
  if (out == whole) memcpy(sums, whole, rows * STRIDE);
}

#else

struct AmxScope {};
void multiply_on_amx(float*, bool, const float*, const float*, Size, Size);

#endif
