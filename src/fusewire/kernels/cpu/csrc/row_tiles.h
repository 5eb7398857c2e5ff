// Tiles in which a vector runs along a row.
#pragma once

#include "tiles.h"

namespace fusewire {

struct AlongRow : Whole {
  Index column;

  Vec parameter(const float* values) const { return fusewire::load(values + column); }
};

// A row's last vector, of which sums must `keep` only some lanes.
struct EndOfRow : AlongRow {
  Ints own;

  Vec keep(Vec a) const { return where(own, a); }
};

// Adds up the lanes of what `sum_row(start, each row value)` gives, for four rows at a time. A padded tile has
// memory for a whole number of vectors of rows.
template <bool kPadded, std::size_t kCount, class SumRow, class... Rows>
FUSEWIRE_INLINE inline void sum_rows(const Tile& tile, RowValues (&results)[kCount], SumRow sum_row,
                                     const Rows&... values) {
  const Index rows = tile.rows(), width = tile.width();
  for (Index first = 0; first < round_up(rows, kLanes); first += 4) {
    Vec lanes[kCount][4];
    for (Index i = 0, row = first; i < 4; ++i, ++row) {
      Sums<kCount> sums = kPadded || row < rows ? sum_row(row * width, splat(values[row])...) : Sums<kCount>{};
      for (std::size_t k = 0; k < kCount; ++k) lanes[k][i] = sums[k];
    }
    for (std::size_t k = 0; k < kCount; ++k) store_quad(results[k] + first, add_lanes(lanes[k]));
  }
}

// Rows of a vector or more. The last vector ends with the row, and so overlaps the one before.
class WideTile : public FlatTile {
 public:
  WideTile(RowShape shape, Range range);

  float* by_rows(float* values) { return values; }
  ColumnSums column_sums() const { return ColumnSums(round_up(width(), kLanes)); }
  Floats finish(ColumnSums& sums) const;

  template <std::size_t kCount, class Body, class... Rows>
  FUSEWIRE_INLINE void sum(RowValues (&results)[kCount], Body body, const Rows&... values) const {
    const Index width = this->width(), last = width - kLanes;
    const Ints own = ~first_lanes(kLanes - width % kLanes);
    auto sum_row = [&](Index start, auto... row_values) FUSEWIRE_INLINE {
      Sums<kCount> sums = sum_steps<kCount>(width / kLanes, [&](Index step, Sums<kCount>& running) FUSEWIRE_INLINE {
        body(AlongRow{{start + step * kLanes}, step * kLanes}, running, row_values...);
      });
      if (width % kLanes) body(EndOfRow{{{start + last}, last}, own}, sums, row_values...);
      return sums;
    };
    sum_rows<false>(*this, results, sum_row, values...);
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map(Body body, const Rows&... values) const {
    walk([&](AlongRow at, Index, auto... row_values) FUSEWIRE_INLINE { body(at, row_values...); }, values...);
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map_and_sum(ColumnSums (&columns)[2], Body body, const Rows&... values) const {
    float *first = columns[0].slots(), *second = columns[1].slots();
    auto visit = [&](AlongRow at, Index slot, auto... row_values) FUSEWIRE_INLINE {
      Sums<2> terms = body(at, row_values...);
      store(first + slot, load(first + slot) + terms[0]);
      store(second + slot, load(second + slot) + terms[1]);
    };
    walk(visit, values...);
    for (ColumnSums& sums : columns) sums.added(rows_);
  }

 private:
  template <class Visit, class... Rows>
  FUSEWIRE_INLINE void walk(Visit visit, const Rows&... values) const {
    const Index width = this->width(), last = width - kLanes;
    auto walk_row = [&](Index start, auto... row_values) FUSEWIRE_INLINE {
      Index column = 0;
      for (; column < last; column += kLanes) visit(AlongRow{{start + column}, column}, column, row_values...);
      visit(AlongRow{{start + last}, last}, column, row_values...);
    };
    for (Index row = 0, rows = rows_; row < rows; ++row) walk_row(row * width, splat(values[row])...);
  }
};

// Rows of a few vectors, where a loop would cost more than its body. The last vector reaches into the next row,
// whose own results then overwrite it.
template <int kVectors>
class ShortTile : public Tile {
 public:
  ShortTile(RowShape shape, Range range) : Tile(shape, range) {
    capacity_ = kRows;
    buffer_size_ = kRows * shape.width + kLanes;
  }

  const float* read(const Array& array, int number) {
    if (may_overreach(array)) return array.as<float>() + offset();
    array.read(offset(), size(), buffer(number));
    return buffer(number);
  }
  float* destination(const Array& array, int number) {
    return may_overreach(array) ? array.as<float>() + offset() : buffer(number);
  }
  void write(const Array& array, const float* values) const { array.commit(offset(), size(), values); }
  float* by_rows(float* values) { return values; }
  ColumnSums column_sums() const { return ColumnSums(kVectors * kLanes); }
  Floats finish(ColumnSums& sums) const { return sums.finish(); }

  template <std::size_t kCount, class Body, class... Rows>
  FUSEWIRE_INLINE void sum(RowValues (&results)[kCount], Body body, const Rows&... values) const {
    constexpr Index kLast = (kVectors - 1) * kLanes;
    const Ints own = first_lanes(width() - kLast);
    auto sum_row = [&](Index start, auto... row_values) FUSEWIRE_INLINE {
      Sums<kCount> sums = no_terms<kCount>();
      for (Index column = 0; column < kLast; column += kLanes)
        body(AlongRow{{start + column}, column}, sums, row_values...);
      body(EndOfRow{{{start + kLast}, kLast}, own}, sums, row_values...);
      return sums;
    };
    sum_rows<true>(*this, results, sum_row, values...);
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map(Body body, const Rows&... values) const {
    walk([&](AlongRow at, int, auto... row_values) FUSEWIRE_INLINE { body(at, row_values...); }, values...);
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map_and_sum(ColumnSums (&columns)[2], Body body, const Rows&... values) const {
    Sums<2> sums[kVectors] = {};
    auto visit = [&](AlongRow at, int vector, auto... row_values) FUSEWIRE_INLINE {
      Sums<2> terms = body(at, row_values...);
      for (int k = 0; k < 2; ++k) sums[vector][k] += terms[k];
    };
    walk(visit, values...);
    add_to_slots(columns, sums);
  }

 private:
  // More would let the column sums' error grow.
  static constexpr Index kRows = 64;

  template <class Visit, class... Rows>
  FUSEWIRE_INLINE void walk(Visit visit, const Rows&... values) const {
    auto walk_row = [&](Index start, auto... row_values) FUSEWIRE_INLINE {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) visit(AlongRow{{start + i * kLanes}, i * kLanes}, i, row_values...);
    };
    for (Index row = 0, rows = rows_, width = this->width(); row < rows; ++row) {
      walk_row(row * width, splat(values[row])...);
    }
  }
};

}  // namespace fusewire
