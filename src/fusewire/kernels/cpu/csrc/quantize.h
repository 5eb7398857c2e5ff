// Quantising. `fusewire.kernels.operands` defines the formats, and the amax that is called a limit here.
#pragma once

#include "array.h"

namespace fusewire {

// The width of a row of 8-bit values.
constexpr Index padded(Index width) { return round_up(width, 16); }

// The largest |x| as an integer. These order as the floats do, and put NaN on top: a float maximum would drop it.
std::int32_t largest_magnitude(const float* values, Index count);
// It is infinite for NaN, which keeps the products non-finite.
float limit_of(std::int32_t magnitude, Type format);

void expect_quantized(const Array& quantized, Index rows, Index width);
void quantize(const float* values, Index count, float limit, const Array& quantized, Index offset);
void clear_padding(const Array& quantized, Index row, Index width);

// 8-bit rows with a limit each, or nothing.
class QuantizedRows {
 public:
  QuantizedRows(const Array& values, const Array& limits, Index rows, Index width);

  explicit operator bool() const { return bool(values_); }
  void write(Index first, Index rows, const float* from) const;

 private:
  Array values_, limits_;
  Index width_;
};

}  // namespace fusewire
