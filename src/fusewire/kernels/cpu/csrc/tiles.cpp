#include "tiling.h"

namespace fusewire {
namespace {

// A few arrays of this size fit in L1.
constexpr Index kTileElements = 1024;
// Rows that lie apart are fetched in runs, which must be long. Their tiles fit in L2.
constexpr Index kStridedTileElements = 32768;
constexpr Index kRunsAhead = 4;

}  // namespace

RowShape row_shape(const Array& x, Index width, Index inner) {
  const Index block = elements_of(width, inner);
  x.expect("input", x.size);
  require(block > 0 && x.size > 0 && x.size % block == 0, "input", "must hold whole rows");
  return {x.size / width, width, inner};
}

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

WideTile::WideTile(RowShape shape, Range range) : FlatTile(shape, range) {
  capacity_ = std::min(capacity_, kMostTileRows);
}

Floats WideTile::finish(ColumnSums& sums) const {
  Floats totals = sums.finish();
  // The overlapping vector has slots of its own.
  store(totals + width() - kLanes, load(totals + round_up(width(), kLanes) - kLanes));
  return totals;
}

ColumnTile::ColumnTile(RowShape shape, Range range, Index rows) : Tile(shape, range), pitch_(pitch_for(rows)) {
  capacity_ = rows;
  buffer_size_ = elements_of(pitch_, round_up(shape.width, 4));
}

void ColumnTile::clear_spare_lanes(float* columns) const {
  const Index present = rows_ % kLanes;
  for (Index column = 0; present && column < width(); ++column) {
    float* last = columns + column * pitch_ + rows_ - present;
    store(last, where(first_lanes(present), load(last)));
  }
}

Floats ColumnTile::finish(ColumnSums& sums) const {
  Floats totals = sums.finish();
  for (Index column = 0; column < width(); ++column) totals[column] = add_lanes(load(totals + column * kLanes));
  return totals;
}

StridedTile::StridedTile(RowShape shape, Range range)
    : ColumnTile(shape, range,
                 round_up(std::clamp<Index>(std::min(kStridedTileElements / shape.width, range.end - range.begin), 1,
                                            kMostTileRows),
                          kLanes)) {}

// Where runs are long, a tile ends with its run, so that most tiles can be written in place.
bool StridedTile::advance() {
  if (!Tile::advance()) return false;
  if (shape_.inner >= capacity_) rows_ = std::min(rows_, shape_.inner - first_ % shape_.inner);
  return true;
}

// Calls `copy(at, run in the array, its start in a buffer)` along each run of rows that lie side by side.
template <class Copy>
void StridedTile::each_run(const Array& array, Copy copy) const {
  const Index width = shape_.width, inner = shape_.inner;
  with_floating_type(array.type, [&](auto typed) {
    using Element = ElementOf<decltype(typed)>;
    for (Index row = 0, count; row < rows_; row += count) {
      const Index outer = (first_ + row) / inner, position = (first_ + row) % inner;
      count = std::min(inner - position, rows_ - row);
      for (Index column = 0; column < width; ++column) {
        Element* run = array.as<Element>() + (outer * width + column) * inner + position;
        // The processor cannot guess where the next run starts.
        const Upcoming next{reinterpret_cast<std::uintptr_t>(run) + kRunsAhead * inner * sizeof(Element),
                            sizeof(Element)};
        each_vector(count, [&, start = column * pitch_ + row](auto at) FUSEWIRE_INLINE {
          at.prefetch(next);
          copy(at, run, start);
        });
      }
    }
  });
}

const float* StridedTile::read(const Array& array, int number) {
  float* columns = buffer(number);
  each_run(array, [=](auto at, auto* run, Index start) { at.store(columns + start, at.load(run)); });
  clear_spare_lanes(columns);
  return columns;
}

float* StridedTile::destination(const Array& array, int number) {
  in_place_ = array.type == Type::float32 && rows_ % kLanes == 0 && first_ % shape_.inner + rows_ <= shape_.inner;
  return in_place_ ? array.as<float>() + start() : buffer(number);
}

void StridedTile::write(const Array& array, const float* values) const {
  if (array && !in_place_)
    each_run(array, [=](auto at, auto* run, Index start) { at.store(run, at.load(values + start)); });
}

}  // namespace fusewire
