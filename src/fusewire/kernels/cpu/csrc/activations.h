// Activations and their slopes. The compiler drops a slope that is not used.
#pragma once

#include <string_view>

#include "array.h"
#include "functions.h"

namespace fusewire {

struct Activated {
  Vec value, slope;
};

constexpr float kRootTwoOverPi = 0.7978845608f;

// Abramowitz and Stegun's 7.1.26, good to 1e-7. The slope shares its exponential.
FUSEWIRE_INLINE inline Activated gelu(Vec x) {
  Vec bell = exp(x * x * -0.5f), t = 1.0f / fma(abs(x), splat(0.2316419f), splat(1)), tail = splat(0.5307027145f);
  for (float term : {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f}) tail = fma(tail, t, splat(term));
  tail *= t * bell;
  Vec cdf = x < 0 ? tail : 1 - tail;
  return {x * cdf, fma(x * bell, splat(0.5f * kRootTwoOverPi), cdf)};
}

// x · sigmoid(inner), where `inner` has this slope.
FUSEWIRE_INLINE inline Activated self_gated(Vec x, Vec inner, Vec inner_slope) {
  Vec gate = sigmoid(inner), value = x * gate;
  return {value, fma(value * (1 - gate), inner_slope, gate)};
}

FUSEWIRE_INLINE inline Activated gelu_tanh(Vec x) {
  constexpr float kLinear = 2 * kRootTwoOverPi, kCubic = 0.044715f * kLinear;
  Vec square = x * x;
  return self_gated(x, x * fma(square, splat(kCubic), splat(kLinear)), fma(square, splat(3 * kCubic), splat(kLinear)));
}

// Calls `body` with the function of this kind. For "dact", the argument is the slope itself.
template <class Body>
void with_activation(std::string_view kind, Body body) {
  if (kind == "identity") return body([](Vec x) FUSEWIRE_INLINE { return Activated{x, splat(1)}; });
  if (kind == "dact") return body([](Vec x) FUSEWIRE_INLINE { return Activated{x, x}; });
  if (kind == "gelu") return body([](Vec x) FUSEWIRE_INLINE { return gelu(x); });
  if (kind == "gelu_tanh") return body([](Vec x) FUSEWIRE_INLINE { return gelu_tanh(x); });
  if (kind == "silu") return body([](Vec x) FUSEWIRE_INLINE { return self_gated(x, x, splat(1)); });
  if (kind == "quick_gelu") return body([](Vec x) FUSEWIRE_INLINE { return self_gated(x, x * 1.702f, splat(1.702f)); });
  refuse("kind", "is not an activation");
}

}  // namespace fusewire
