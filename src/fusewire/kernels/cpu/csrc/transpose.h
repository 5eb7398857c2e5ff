// Turning rows into columns and back, a vector of rows by four columns at a time.
//
// Both read or write whole blocks: rows up to a multiple of kLanes, and columns up to a multiple of 4. In the
// array of rows, a block's excess columns are the start of the next row.
#pragma once

#include "vectors.h"

namespace fusewire {

FUSEWIRE_INLINE inline void rows_to_columns(const float* from, Index stride, Index rows, Index width, float* to,
                                            Index pitch) {
  for (Index column = 0; column < width; column += 4) {
    for (Index row = 0; row < rows; row += kLanes) {
      Vec block[4];
      for (int i = 0; i < 4; ++i) block[i] = load_quads(from + (row + i) * stride + column, 4 * stride);
      transpose_quads(block);
      for (int i = 0; i < 4 && column + i < width; ++i) store(to + (column + i) * pitch + row, block[i]);
    }
  }
}

template <int kQuad = 0>
FUSEWIRE_INLINE inline void store_rows(const Vec (&block)[4], float* to, Index stride) {
  for (int i = 0; i < 4; ++i) store_quad(to + (4 * kQuad + i) * stride, quad_of<kQuad>(block[i]));
  if constexpr (kQuad + 1 < kLanes / 4) store_rows<kQuad + 1>(block, to, stride);
}

// The last columns go first, and rows go in order, so that the excess is always overwritten.
FUSEWIRE_INLINE inline void columns_to_rows(const float* from, Index pitch, Index rows, Index width, float* to) {
  for (Index column = round_up(width, 4) - 4; column >= 0; column -= 4) {
    for (Index row = 0; row < rows; row += kLanes) {
      Vec block[4];
      for (int i = 0; i < 4; ++i) block[i] = column + i < width ? load(from + (column + i) * pitch + row) : Vec{};
      transpose_quads(block);
      store_rows(block, to + row * width + column, width);
    }
  }
}

}  // namespace fusewire
