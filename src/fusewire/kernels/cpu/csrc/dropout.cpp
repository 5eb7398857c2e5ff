// Dropout in a pass of its own, with an optional addend.

#include "dropout.h"

#include "binding.h"

namespace fusewire {
namespace {

void dropout_add(Array x, Array addend, Array seed, Array y, Index width, std::int32_t threshold, float scale) {
  const Index rows = row_shape(x, width, 1).rows;
  addend.expect_if_given("the addend", x.size);
  y.expect("the result", x.size);
  const Dropout dropout(seed, threshold, scale);

  Shares(rows, width).run([&](int, Range range) {
    const Floats buffer(width), spare(width);
    float* values = buffer;
    for (Index row = range.begin; row < range.end; ++row) {
      x.read(row * width, width, values);
      dropout.apply(row, width, values);
      if (addend) {
        const float* other = addend.view(row * width, width, spare);
        each_vector(width, [=](auto at) { at.store(values, at.load(values) + at.load(other)); });
      }
      y.write(row * width, width, values);
    }
  });
}

FUSEWIRE_KERNEL(dropout_add);

}  // namespace
}  // namespace fusewire
