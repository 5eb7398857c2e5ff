// Which kind of tile suits a shape.
#pragma once

#include "column_tiles.h"
#include "row_tiles.h"

namespace fusewire {

// Transposing pays while a row would leave most of a vector idle.
constexpr int kMostNarrowWidth = std::max(4, kLanes / 2 - 1), kMostShortVectors = 4;

template <class Kind, class Body>
__attribute__((noinline)) void with_tile(RowShape shape, Range range, Body& body) {
  Kind tile(shape, range);
  body(tile);
}

// Calls `body(tile)` with a tile that is ready to `advance` through this range of rows.
template <int kWidth = 1, int kVectors = kMostNarrowWidth / kLanes + 1, class Body>
void with_contiguous_tile(RowShape shape, Range range, Body body) {
  if constexpr (kWidth <= kMostNarrowWidth) {
    if (shape.width == kWidth) return with_tile<NarrowTile<kWidth>>(shape, range, body);
    with_contiguous_tile<kWidth + 1, kVectors>(shape, range, body);
  } else if constexpr (kVectors <= kMostShortVectors) {
    if (shape.width <= kVectors * kLanes) return with_tile<ShortTile<kVectors>>(shape, range, body);
    with_contiguous_tile<kWidth, kVectors + 1>(shape, range, body);
  } else {
    with_tile<WideTile>(shape, range, body);
  }
}

// The same for rows along any axis.
template <class Body>
void with_any_tile(RowShape shape, Range range, Body body) {
  shape.inner == 1 ? with_contiguous_tile(shape, range, body) : with_tile<StridedTile>(shape, range, body);
}

}  // namespace fusewire
