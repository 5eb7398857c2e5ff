#include "quantize.h"

namespace fusewire {
namespace {

constexpr std::int32_t kExponentBits = 0x7F800000, kFloat8Carry = 0x1FFFFF;
constexpr float kLeastLimit = 0x1p-118f;

template <class Element>
void scale_into(const float* values, Index count, float factor, Element* to) {
  each_vector(count, [=](auto at) { at.store(to, at.load(values) * factor); });
}

}  // namespace

std::int32_t largest_magnitude(const float* values, Index count) {
  Ints largest{};
  each_vector(count, [&](auto at) {
    Ints magnitude = Ints(abs(at.load(values)));
    largest = magnitude > largest ? magnitude : largest;
  });
  std::int32_t found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found = std::max(found, std::int32_t(largest[lane]));
  return found;
}

float limit_of(std::int32_t magnitude, Type format) {
  std::int32_t bits = std::min(magnitude, kExponentBits);
  if (format == Type::float8) bits = (bits + kFloat8Carry) & kExponentBits;
  float limit;
  std::memcpy(&limit, &bits, sizeof limit);
  return limit;
}

void expect_quantized(const Array& quantized, Index rows, Index width) {
  require(quantized.type == Type::int8 || quantized.type == Type::float8, "the format", "must be int8 or float8");
  quantized.expect_output("the 8-bit values", elements_of(rows, padded(width)));
}

void quantize(const float* values, Index count, float limit, const Array& quantized, Index offset) {
  limit = std::max(limit, kLeastLimit);
  if (quantized.type == Type::int8) {
    scale_into(values, count, 127 / limit, quantized.as<std::int8_t>() + offset);
  } else {
    scale_into(values, count, 256 / limit, quantized.as<Float8>() + offset);
  }
}

void clear_padding(const Array& quantized, Index row, Index width) {
  std::fill_n(quantized.as<std::int8_t>() + row * padded(width) + width, padded(width) - width, 0);
}

QuantizedRows::QuantizedRows(const Array& values, const Array& limits, Index rows, Index width)
    : values_(values), limits_(limits), width_(width) {
  if (!values) return;
  expect_quantized(values, rows, width);
  limits.expect("the limits", rows, Type::float32);
}

void QuantizedRows::write(Index first, Index rows, const float* from) const {
  for (Index row = first; values_ && row < first + rows; ++row, from += width_) {
    const float limit = limits_.as<float>()[row] = limit_of(largest_magnitude(from, width_), values_.type);
    quantize(from, width_, limit, values_, row * padded(width_));
    clear_padding(values_, row, width_);
  }
}

}  // namespace fusewire
