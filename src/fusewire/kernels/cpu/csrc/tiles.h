// A few rows at a time, held in the cache, so that a kernel can take their sums and then use them.
//
// A kernel is written once, over the kinds of tile that tiling.h chooses from. They all offer:
//
//   read(array, buffer)               the tile's values, in its own layout
//   destination(array, buffer)        where to put results;  write(array, values) then delivers them
//   sum(sums, body, rows...)          body(at, running sums, each row value) adds one vector's terms
//   map(body, rows...)                body(at, each row value) handles one vector
//   map_and_sum(columns, body, ...)   the same, and the two terms that body returns are summed by column
#pragma once

#include <array>

#include "column_sums.h"
#include "threads.h"

namespace fusewire {

constexpr Index kMostTileRows = 256;

// Rows of `width` elements that lie `inner` apart.
struct RowShape {
  Index rows, width, inner;
};

RowShape row_shape(const Array& x, Index width, Index inner);

// One number for each row of a tile.
struct alignas(64) RowValues {
  float values[kMostTileRows];

  operator float*() { return values; }
  operator const float*() const { return values; }
};

template <std::size_t kCount>
using Sums = std::array<Vec, kCount>;

// -0 is the one start that the compiler may drop from a sum.
template <std::size_t kCount>
FUSEWIRE_INLINE inline Sums<kCount> no_terms() {
  Sums<kCount> sums;
  for (Vec& sum : sums) sum = splat(-0.0f);
  return sums;
}

template <std::size_t kVectors>
FUSEWIRE_INLINE inline void add_to_slots(ColumnSums (&columns)[2], const Sums<2> (&sums)[kVectors]) {
  for (int k = 0; k < 2; ++k) {
    float* slots = columns[k].slots();
    for (std::size_t i = 0; i < kVectors; ++i) store(slots + i * kLanes, load(slots + i * kLanes) + sums[i][k]);
    columns[k].added(1);
  }
}

// The sums of `step(i, sums)` for i below `count`.
template <std::size_t kCount, class Step>
FUSEWIRE_INLINE inline Sums<kCount> sum_steps(Index count, Step step) {
  constexpr Index kMostPlainSteps = 64;
  auto plainly = [&](Index i, Index end) FUSEWIRE_INLINE {
    Sums<kCount> even{}, odd{};
    if constexpr (kCount > 4) {  // A second set would not fit in the registers.
      for (; i < end; ++i) step(i, even);
    } else {
      for (; i + 2 <= end; i += 2) step(i, even), step(i + 1, odd);
      if (i < end) step(i, even);
      for (std::size_t k = 0; k < kCount; ++k) even[k] += odd[k];
    }
    return even;
  };
  if (count <= kMostPlainSteps) return plainly(0, count);
  CompensatedSum totals[kCount];
  Sums<kCount> sums;
  for (Index i = 0; i < count; i += kMostPlainSteps) {
    sums = plainly(i, std::min(i + kMostPlainSteps, count));
    for (std::size_t k = 0; k < kCount; ++k) totals[k].add(sums[k]);
  }
  for (std::size_t k = 0; k < kCount; ++k) sums[k] = totals[k].total;
  return sums;
}

class Tile {
 public:
  static constexpr int kBuffers = 5;

  Index first() const { return first_; }
  Index rows() const { return rows_; }
  Index capacity() const { return capacity_; }
  Index width() const { return shape_.width; }
  // For rows that lie side by side: where the tile starts in an array, and its elements.
  Index offset() const { return first_ * shape_.width; }
  Index size() const { return rows_ * shape_.width; }

  bool advance() {
    first_ += rows_;
    rows_ = std::min(capacity_, end_ - first_);
    return rows_ > 0;
  }

  float* buffer(int number) {
    if (!buffers_[number]) buffers_[number] = Floats(buffer_size_, 0.0f);
    return buffers_[number];
  }

  Upcoming place_in(const Array& array, Index ahead = 0) const {
    const Index item_size = array.item_size();
    return {reinterpret_cast<std::uintptr_t>(array.data) + (offset() + ahead) * item_size, item_size};
  }
  Upcoming upcoming(const Array& array) const { return place_in(array, size()); }

  // Calls `body(at, present)` for each vector of RowValues. `present` marks the lanes that have a row.
  template <class Body>
  FUSEWIRE_INLINE void per_row(Body body) const {
    Ints remaining = std::int32_t(rows_) - lane_numbers();
    for (Index row = 0, rows = rows_; row < rows; row += kLanes, remaining -= kLanes) body(Whole{row}, remaining > 0);
  }

 protected:
  Tile(RowShape shape, Range range) : shape_(shape), first_(range.begin), end_(range.end) {}

  // Whether a vector may reach past the tile in this array: onto rows that this thread has yet to write.
  bool may_overreach(const Array& array) const {
    return array.type == Type::float32 && (end_ - first_ - capacity_) * width() >= kLanes;
  }

  RowShape shape_;
  Index first_, end_, rows_ = 0, capacity_ = 0, buffer_size_ = 0;
  Floats buffers_[kBuffers];
};

// Rows as one run of elements, for kernels that take no sums along them.
class FlatTile : public Tile {
 public:
  FlatTile(RowShape shape, Range range);

  const float* read(const Array& array, int number) {
    return array.view(offset(), size(), array.type == Type::float32 ? nullptr : buffer(number));
  }
  float* destination(const Array& array, int number) {
    return array.destination(offset(), array.type == Type::float32 ? nullptr : buffer(number));
  }
  void write(const Array& array, const float* values) const { array.commit(offset(), size(), values); }

  // From a slot for each element of a tile to a total for each column.
  Floats finish(ColumnSums& sums) const;
};

}  // namespace fusewire
