// A few rows at a time, held in the cache, so that a kernel can take their sums and then use them.
//
// A kernel is written once, over two kinds of tile. In a RowTile a vector runs along a row. In a ColumnTile
// each lane is a row of its own, which suits narrow rows and rows whose elements lie apart. Both offer:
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

// The next tile of an array. Fetching it while results are written keeps reads and writes going together.
struct Upcoming {
  std::uintptr_t address;
  Index item_size;

  void prefetch(Index index) const { __builtin_prefetch(reinterpret_cast<const void*>(address + index * item_size)); }
};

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

  Upcoming upcoming(const Array& array) const {
    const Index item_size = shape_.inner == 1 ? array.item_size() : 0;
    return {reinterpret_cast<std::uintptr_t>(array.data) + (offset() + size()) * item_size, item_size};
  }

  // Calls `body(at, present)` for each vector of RowValues. `present` marks the lanes that have a row.
  template <class Body>
  FUSEWIRE_INLINE void per_row(Body body) const {
    for (Index row = 0, rows = rows_; row < rows; row += kLanes) body(Whole{row}, first_lanes(rows - row));
  }

 protected:
  Tile(RowShape shape, Range range) : shape_(shape), first_(range.begin), end_(range.end) {}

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

class RowTile : public FlatTile {
 public:
  RowTile(RowShape shape, Range range);

  float* by_rows(float* values) { return values; }

  ColumnSums column_sums() const { return ColumnSums(round_up(width(), kLanes)); }
  Floats finish(ColumnSums& sums) const;

  template <std::size_t kCount, class Body, class... Rows>
  FUSEWIRE_INLINE void sum(RowValues (&results)[kCount], Body body, const Rows&... values) const {
    const Index width = this->width(), rows = rows_, padded_rows = round_up(rows, kLanes);
    const Ints unseen = ~first_lanes(kLanes - width % kLanes);
    auto sum_row = [&](Index start, auto... row_values) FUSEWIRE_INLINE {
      Sums<kCount> sums = sum_steps<kCount>(width / kLanes, [&](Index step, Sums<kCount>& running) FUSEWIRE_INLINE {
        body(At{{start + step * kLanes}, step * kLanes}, running, row_values...);
      });
      if (width % kLanes) body(Overlapping{{{start + width - kLanes}, width - kLanes}, unseen}, sums, row_values...);
      return sums;
    };
    for (Index first = 0; first < padded_rows; first += 4) {
      Vec lanes[kCount][4];
      for (Index i = 0, row = first; i < 4; ++i, ++row) {
        Sums<kCount> sums = row < rows ? sum_row(row * width, splat(values[row])...) : Sums<kCount>{};
        for (std::size_t k = 0; k < kCount; ++k) lanes[k][i] = sums[k];
      }
      for (std::size_t k = 0; k < kCount; ++k) store_quad(results[k] + first, add_lanes(lanes[k]));
    }
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map(Body body, const Rows&... values) const {
    walk([&](At at, Index, auto... row_values) FUSEWIRE_INLINE { body(at, row_values...); }, values...);
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map_and_sum(ColumnSums (&columns)[2], Body body, const Rows&... values) const {
    float *first = columns[0].slots(), *second = columns[1].slots();
    walk(
        [&](At at, Index slot, auto... row_values) FUSEWIRE_INLINE {
          Sums<2> terms = body(at, row_values...);
          store(first + slot, load(first + slot) + terms[0]);
          store(second + slot, load(second + slot) + terms[1]);
        },
        values...);
    for (ColumnSums& sums : columns) sums.added(rows_);
  }

 private:
  struct At : Whole {
    Index column;
    Vec parameter(const float* values) const { return fusewire::load(values + column); }
  };
  // A row's last vector ends with the row, and so repeats some elements. Sums must `keep` only the others.
  struct Overlapping : At {
    Ints unseen;
    Vec keep(Vec a) const { return where(unseen, a); }
  };

  template <class Visit, class... Rows>
  FUSEWIRE_INLINE void walk(Visit visit, const Rows&... values) const {
    const Index width = this->width(), last = width - kLanes;
    auto walk_row = [&](Index start, auto... row_values) FUSEWIRE_INLINE {
      Index column = 0;
      for (; column < last; column += kLanes) visit(At{{start + column}, column}, column, row_values...);
      visit(At{{start + last}, last}, column, row_values...);
    };
    for (Index row = 0, rows = rows_; row < rows; ++row) walk_row(row * width, splat(values[row])...);
  }
};

class ColumnTile : public Tile {
 public:
  ColumnTile(RowShape shape, Range range);

  const float* read(const Array& array, int number);
  float* destination(const Array&, int number) { return buffer(number); }
  void write(const Array& array, const float* values);
  // The values with each row's elements side by side.
  float* by_rows(const float* values);

  ColumnSums column_sums() const { return ColumnSums(width() * kLanes); }
  Floats finish(ColumnSums& sums) const;

  template <std::size_t kCount, class Body, class... Rows>
  FUSEWIRE_INLINE void sum(RowValues (&results)[kCount], Body body, const Rows&... values) const {
    const Index width = this->width(), pitch = pitch_;
    auto sum_rows = [&](Index row, auto... row_values) FUSEWIRE_INLINE {
      return sum_steps<kCount>(width, [&](Index column, Sums<kCount>& running) FUSEWIRE_INLINE {
        body(At{{column * pitch + row}, column}, running, row_values...);
      });
    };
    for (Index row = 0, rows = rows_; row < rows; row += kLanes) {
      Sums<kCount> sums = sum_rows(row, load(values + row)...);
      for (std::size_t k = 0; k < kCount; ++k) store(results[k] + row, sums[k]);
    }
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map(Body body, const Rows&... values) const {
    const Index width = this->width(), pitch = pitch_, rows = rows_;
    for (Index column = 0; column < width; ++column) {
      for (Index row = 0; row < rows; row += kLanes) body(At{{column * pitch + row}, column}, load(values + row)...);
    }
  }

  template <class Body, class... Rows>
  FUSEWIRE_INLINE void map_and_sum(ColumnSums (&columns)[2], Body body, const Rows&... values) const {
    const Index width = this->width(), pitch = pitch_, rows = rows_;
    float *first = columns[0].slots(), *second = columns[1].slots();
    for (Index column = 0; column < width; ++column) {
      Sums<2> sums{};
      for (Index row = 0; row < rows; row += kLanes) {
        Sums<2> terms = body(At{{column * pitch + row}, column}, load(values + row)...);
        sums[0] += terms[0];
        sums[1] += terms[1];
      }
      store(first + column * kLanes, load(first + column * kLanes) + sums[0]);
      store(second + column * kLanes, load(second + column * kLanes) + sums[1]);
    }
    for (ColumnSums& sums : columns) sums.added(1);
  }

 private:
  struct At : Whole {
    Index column;
    Vec parameter(const float* values) const { return splat(values[column]); }
  };

  bool reaches_in_place(const Array& array) const;
  template <class Copy>
  void each_run(Copy copy) const;

  // The distance between columns in a buffer. The lanes that have no row read as 0.
  Index pitch_;
};

bool suits_columns(RowShape shape);

// Calls `body(share, tile)` on each thread, with a tile that is ready to `advance` through the thread's rows.
template <class Body>
void with_tiles(const Shares& shares, RowShape shape, Body body) {
  shares.run([&](int share, Range range) {
    if (suits_columns(shape)) {
      ColumnTile tile(shape, range);
      body(share, tile);
    } else {
      RowTile tile(shape, range);
      body(share, tile);
    }
  });
}

}  // namespace fusewire
