#include "tiles.h"

#include "transpose.h"

namespace fusewire {
namespace {

// A few arrays of this size fit in L1.
constexpr Index kTileElements = 1024;
// Rows that lie apart are fetched in runs, which must be long. Their tiles fit in L2.
constexpr Index kStridedTileElements = 32768;
// Below this width, transposing costs less than adding up the lanes of every row.
constexpr Index kLeastRowWidth = 2 * kLanes;
// The most that a transposed block reaches past its last row.
constexpr Index kExcess = 3;
constexpr int kRowsBuffer = Tile::kBuffers - 1;

}  // namespace

RowShape row_shape(const Array& x, Index width, Index inner) {
  const Index block = elements_of(width, inner);
  x.expect("input", x.size);
  require(block > 0 && x.size > 0 && x.size % block == 0, "input", "must hold whole rows");
  return {x.size / width, width, inner};
}

bool suits_columns(RowShape shape) { return shape.inner > 1 || shape.width < kLeastRowWidth; }

FlatTile::FlatTile(RowShape shape, Range range) : Tile(shape, range) {
  capacity_ = std::max<Index>(std::min(kTileElements / shape.width, range.end - range.begin), 1);
  if (capacity_ > kLanes) capacity_ -= capacity_ % kLanes;
  buffer_size_ = capacity_ * shape.width;
}

Floats FlatTile::finish(ColumnSums& sums) const {
  Floats totals = sums.finish();
  for (Index column = 0; capacity_ > 1 && column < width(); ++column) {
    double total = 0;
    for (Index row = 0; row < capacity_; ++row) total += totals[row * width() + column];
    totals[column] = float(total);
  }
  return totals;
}

RowTile::RowTile(RowShape shape, Range range) : FlatTile(shape, range) {
  capacity_ = std::min(capacity_, kMostTileRows);
}

Floats RowTile::finish(ColumnSums& sums) const {
  Floats totals = sums.finish();
  // The overlapping vector has slots of its own.
  store(totals + width() - kLanes, load(totals + round_up(width(), kLanes) - kLanes));
  return totals;
}

ColumnTile::ColumnTile(RowShape shape, Range range) : Tile(shape, range) {
  const Index rows = (shape.inner == 1 ? kTileElements : kStridedTileElements) / shape.width;
  capacity_ = round_up(std::clamp<Index>(std::min(rows, range.end - range.begin), 1, kMostTileRows), kLanes);
  // An odd number of vectors spreads the columns over all sets of the cache.
  pitch_ = (capacity_ / kLanes | 1) * kLanes;
  buffer_size_ = elements_of(pitch_, round_up(shape.width, 4));
}

// Whether the excess of a transposition falls on rows that this thread has yet to write.
bool ColumnTile::reaches_in_place(const Array& array) const {
  return array.type == Type::float32 && first_ + capacity_ + kExcess <= end_;
}

// Calls `copy(offset in the array, offset in a buffer, count)` for each run of rows that lie side by side.
template <class Copy>
void ColumnTile::each_run(Copy copy) const {
  const Index width = shape_.width, inner = shape_.inner;
  for (Index row = 0, count; row < rows_; row += count) {
    const Index outer = (first_ + row) / inner, position = (first_ + row) % inner;
    count = std::min(inner - position, rows_ - row);
    for (Index column = 0; column < width; ++column) {
      copy((outer * width + column) * inner + position, column * pitch_ + row, count);
    }
  }
}

const float* ColumnTile::read(const Array& array, int number) {
  float* columns = buffer(number);
  if (shape_.inner > 1 || width() == 1) {
    if (shape_.inner == 1) {
      array.read(first_, rows_, columns);
    } else {
      each_run([&](Index from, Index to, Index count) { array.read(from, count, columns + to); });
    }
  } else if (reaches_in_place(array)) {
    rows_to_columns(array.as<float>() + offset(), width(), rows_, width(), columns, pitch_);
  } else {
    array.read(offset(), size(), buffer(kRowsBuffer));
    rows_to_columns(buffer(kRowsBuffer), width(), rows_, width(), columns, pitch_);
  }
  if (const Index present = rows_ % kLanes) {
    for (Index column = 0; column < width(); ++column) {
      float* last = columns + column * pitch_ + rows_ - present;
      store(last, where(first_lanes(present), load(last)));
    }
  }
  return columns;
}

void ColumnTile::write(const Array& array, const float* values) {
  if (!array) return;
  if (shape_.inner > 1) {
    each_run([&](Index to, Index from, Index count) { array.write(to, count, values + from); });
  } else if (width() == 1) {
    array.write(first_, rows_, values);
  } else if (reaches_in_place(array)) {
    columns_to_rows(values, pitch_, rows_, width(), array.as<float>() + offset());
  } else {
    array.write(offset(), size(), by_rows(values));
  }
}

float* ColumnTile::by_rows(const float* values) {
  columns_to_rows(values, pitch_, rows_, width(), buffer(kRowsBuffer));
  return buffer(kRowsBuffer);
}

Floats ColumnTile::finish(ColumnSums& sums) const {
  Floats totals = sums.finish();
  for (Index column = 0; column < width(); ++column) totals[column] = add_lanes(load(totals + column * kLanes));
  return totals;
}

}  // namespace fusewire
