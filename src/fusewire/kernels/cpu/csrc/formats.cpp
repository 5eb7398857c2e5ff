// Whole matrices into 8 bits, and 8-bit values or their sums back out.

#include <vector>

#include "binding.h"
#include "quantize.h"
#include "tiles.h"
#include "transpose.h"

namespace fusewire {
namespace {

// The side of the squares in which a matrix is transposed.
constexpr Index kSquare = 64;

void find_limit(Array matrix, Array limit, bool float8) {
  const RowShape shape = row_shape(matrix, 1, 1);
  limit.expect("the limit", 1, Type::float32);
  const Shares shares(shape.rows, 1);
  std::vector<std::int32_t> parts(shares.count());
  shares.run([&](int share, Range range) {
    std::int32_t largest = 0;
    for (FlatTile tile(shape, range); tile.advance();) {
      largest = std::max(largest, largest_magnitude(tile.read(matrix, 0), tile.size()));
    }
    parts[share] = largest;
  });
  *limit.as<float>() = limit_of(*std::max_element(parts.begin(), parts.end()), float8 ? Type::float8 : Type::int8);
}

void quantize_rows(const Array& matrix, Index rows, Index width, float limit, const Array& quantized) {
  Shares(rows, width).run([&](int, Range range) {
    const Floats spare(width);
    for (Index row = range.begin; row < range.end; ++row) {
      quantize(matrix.view(row * width, width, spare), width, limit, quantized, row * padded(width));
      clear_padding(quantized, row, width);
    }
  });
}

void quantize_columns(const Array& matrix, Index rows, Index width, float limit, const Array& quantized) {
  Shares(ceil_div(rows, kSquare), kSquare * width).run([&](int, Range range) {
    const Floats stored(kSquare * kSquare, 0.0f), turned(kSquare * kSquare);
    for (Index column = 0; column < width; column += kSquare) {
      for (Index row = range.begin * kSquare; row < std::min(range.end * kSquare, rows); row += kSquare) {
        const Index height = std::min(kSquare, rows - row), length = std::min(kSquare, width - column);
        for (Index i = 0; i < length; ++i) matrix.read((column + i) * rows + row, height, stored + i * kSquare);
        rows_to_columns(stored, kSquare, length, height, turned, kSquare);
        for (Index i = 0; i < height; ++i) {
          quantize(turned + i * kSquare, length, limit, quantized, (row + i) * padded(width) + column);
          if (column + length == width) clear_padding(quantized, row + i, width);
        }
      }
    }
  });
}

// `width` is the result's. A `transposed` matrix is stored column by column.
void quantize_matrix(Array matrix, Array limit, Array quantized, Index width, bool transposed) {
  const Index rows = row_shape(matrix, width, 1).rows;
  limit.expect("the limit", 1);
  expect_quantized(quantized, rows, width);
  (transposed ? quantize_columns : quantize_rows)(matrix, rows, width, limit.scalar(), quantized);
}

// `source · (row_factors · unit) · column_factors + bias + addend`. Either set of factors may be one for all, and
// the source's rows may be longer than `width`. The result may share memory with the source or the addend.
void rescale(Array source, Array row_factors, float unit, Array column_factors, Array bias, Array addend, Array out,
             Index width) {
  const Index rows = row_shape(out, width, 1).rows, pitch = source.size / rows;
  source.expect("the sums", rows * std::max(pitch, width));
  row_factors.expect_if_given("the rows' limits", row_factors.size == 1 ? 1 : rows);
  column_factors.expect_if_given("the weight's limits", column_factors.size == 1 ? 1 : width);
  bias.expect_if_given("bias", width);
  addend.expect_if_given("the addend", out.size);
  out.prefer_huge_pages();
  const bool shared = column_factors.size == 1;
  const Parameter by_row(row_factors, row_factors ? row_factors.size : 1, 1), biases(bias, width, -0.0f);
  const Parameter by_column(shared ? Array{} : column_factors, width, shared ? column_factors.scalar() : 1);

  Shares(rows, width).run([&](int, Range range) {
    const Floats spare(width), spare_addend(addend ? width : 0);
    const float *factors = by_column, *b = biases;
    for (Index row = range.begin; row < range.end; ++row) {
      const float factor = by_row[row_factors.size > 1 ? row : 0] * unit;
      const float* in = source.view(row * pitch, width, spare);
      const float* addends = addend ? addend.view(row * width, width, spare_addend) : nullptr;
      float* to = out.destination(row * width, spare);
      each_vector(width, [=](auto at) {
        Vec value = at.load(in) * factor * at.load(factors) + at.load(b);
        at.store(to, addends ? value + at.load(addends) : value);
      });
      out.commit(row * width, width, to);
    }
  });
}

FUSEWIRE_KERNEL(find_limit);
FUSEWIRE_KERNEL(quantize_matrix);
FUSEWIRE_KERNEL(rescale);

}  // namespace
}  // namespace fusewire
