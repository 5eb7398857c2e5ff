// Tiles in which each lane is a row of its own. Their buffers hold a column after another.
#pragma once

#include "tiles.h"
#include "transpose.h"

namespace fusewire {

struct AcrossRows : Whole {
  Index column;

  Vec parameter(const float* values) const { return splat(values[column]); }
};

class ColumnTile : public Tile {
 public:
  ColumnSums column_sums() const { return ColumnSums(width() * kLanes); }
  Floats finish(ColumnSums& sums) const;

 protected:
  ColumnTile(RowShape shape, Range range, Index rows);

  // The lanes that have no row must read as 0.
  void clear_spare_lanes(float* columns) const;

  // An odd number of vectors between columns spreads them over all sets of the cache.
  static constexpr Index pitch_for(Index rows) { return (rows / kLanes | 1) * kLanes; }

  Index pitch_;
};

// Rows of a few elements, transposed.
template <int kWidth>
class NarrowTile : public ColumnTile {
 public:
  NarrowTile(RowShape shape, Range range) : ColumnTile(shape, range, kRows) {}

  const float* read(const Array& array, int number) {
    float* columns = buffer(number);
    if (may_overreach(array)) {
      if (kWidth == 1) return array.as<float>() + offset();
      rows_to_columns(array.as<float>() + offset(), kWidth, kRows, kWidth, columns, kPitch);
    } else {
      array.read(offset(), size(), buffer(kRowsBuffer));
      rows_to_columns(buffer(kRowsBuffer), kWidth, rows_, kWidth, columns, kPitch);
      clear_spare_lanes(columns);
    }
    return columns;
  }
  float* destination(const Array&, int number) { return buffer(number); }
  void write(const Array& array, float* values) {
    if (kWidth > 1 && may_overreach(array)) {
      columns_to_rows(values, kPitch, kRows, kWidth, array.as<float>() + offset());
    } else if (array) {
      array.write(offset(), size(), by_rows(values));
    }
  }
  float* by_rows(float* values) {
    if (kWidth == 1) return values;
    columns_to_rows(values, kPitch, rows_, kWidth, buffer(kRowsBuffer));
    return buffer(kRowsBuffer);
  }

  template <std::size_t kCount, class Body, class... Rows>
  FUSEWIRE_INLINE void sum(RowValues (&results)[kCount], Body body, const Rows&... values) const {
    for (Index row = 0, rows = rows_; row < rows; row += kLanes) {
      Sums<kCount> sums = no_terms<kCount>();
      walk(
          row, [&](AcrossRows at, auto... row_values) FUSEWIRE_INLINE { body(at, sums, row_values...); },
          load(values + row)...);
      for (std::size_t k = 0; k < kCount; ++k) store(results[k] + row, sums[k]);
    }
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map(Body body, const Rows&... values) const {
    for (Index row = 0, rows = rows_; row < rows; row += kLanes) walk(row, body, load(values + row)...);
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map_and_sum(ColumnSums (&columns)[2], Body body, const Rows&... values) const {
    Sums<2> sums[kWidth] = {};
    auto visit = [&](AcrossRows at, auto... row_values) FUSEWIRE_INLINE {
      Sums<2> terms = body(at, row_values...);
      for (int k = 0; k < 2; ++k) sums[at.column][k] += terms[k];
    };
    map(visit, values...);
    add_to_slots(columns, sums);
  }

 private:
  static constexpr Index kRows = 128, kPitch = pitch_for(kRows);
  static constexpr int kRowsBuffer = kBuffers - 1;

  template <class Visit, class... Values>
  FUSEWIRE_INLINE static void walk(Index row, Visit visit, Values... row_values) {
#pragma GCC unroll 8
    for (int column = 0; column < kWidth; ++column) visit(AcrossRows{{column * kPitch + row}, column}, row_values...);
  }
};

// Rows whose elements lie apart, such as the channels of an image.
class StridedTile : public ColumnTile {
 public:
  StridedTile(RowShape shape, Range range);

  bool advance();
  Upcoming upcoming(const Array& array) const {
    return {reinterpret_cast<std::uintptr_t>(array.data) + (start() + rows_) * array.item_size(), array.item_size()};
  }

  const float* read(const Array& array, int number);
  float* destination(const Array& array, int number);
  void write(const Array& array, const float* values) const;
  [[noreturn]] float* by_rows(float*) const { refuse("residual", "needs rows that lie side by side"); }

  template <std::size_t kCount, class Body, class... Rows>
  FUSEWIRE_INLINE void sum(RowValues (&results)[kCount], Body body, const Rows&... values) const {
    const Index width = this->width(), pitch = pitch_;
    auto sum_vector = [&](Index row, auto... row_values) FUSEWIRE_INLINE {
      return sum_steps<kCount>(width, [&](Index column, Sums<kCount>& running) FUSEWIRE_INLINE {
        body(AcrossRows{{column * pitch + row}, column}, running, row_values...);
      });
    };
    for (Index row = 0, rows = rows_; row < rows; row += kLanes) {
      Sums<kCount> sums = sum_vector(row, load(values + row)...);
      for (std::size_t k = 0; k < kCount; ++k) store(results[k] + row, sums[k]);
    }
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map(Body body, const Rows&... values) const {
    for (Index column = 0, width = this->width(); column < width; ++column) walk(column, body, values...);
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map_and_sum(ColumnSums (&columns)[2], Body body, const Rows&... values) const {
    float* slots[] = {columns[0].slots(), columns[1].slots()};
    for (Index column = 0, width = this->width(); column < width; ++column) {
      Sums<2> sums{};
      auto visit = [&](At at, auto... row_values) FUSEWIRE_INLINE {
        Sums<2> terms = body(at, row_values...);
        for (int k = 0; k < 2; ++k) sums[k] += terms[k];
      };
      walk(column, visit, values...);
      for (int k = 0; k < 2; ++k) store(slots[k] + column * kLanes, load(slots[k] + column * kLanes) + sums[k]);
    }
    for (ColumnSums& sums : columns) sums.added(1);
  }

 private:
  // Inputs are always in a buffer, and results may go straight to their array.
  struct At : AcrossRows {
    Index in_array, in_destination;

    void store(float* destination, Vec a) const { fusewire::store(destination + in_destination, a); }
    void prefetch(Upcoming next) const { __builtin_prefetch(next.element(in_array), 0, 2); }
  };

  template <class Visit, class... Rows>
  FUSEWIRE_INLINE void walk(Index column, Visit visit, const Rows&... values) const {
    const Index in_buffer = column * pitch_, in_array = column * shape_.inner, out = in_place_ ? in_array : in_buffer;
    for (Index row = 0, rows = rows_; row < rows; row += kLanes) {
      visit(At{{{in_buffer + row}, column}, in_array + row, out + row}, load(values + row)...);
    }
  }

  // Where the first row starts in an array.
  Index start() const { return first_ / shape_.inner * width() * shape_.inner + first_ % shape_.inner; }

  template <class Copy>
  void each_run(const Array& array, Copy copy) const;

  // Whether the last destination was the array itself.
  bool in_place_ = false;
};

}  // namespace fusewire
