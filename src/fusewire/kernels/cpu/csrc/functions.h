// Transcendental functions of vectors, good to about one unit in the last place. They keep a NaN.
#pragma once

#include "elements.h"

namespace fusewire {

// eˣ as scale · (1 + excess), with a power of two for the scale.
struct Exponential {
  Vec scale, excess;

  FUSEWIRE_INLINE explicit Exponential(Vec x) {
    // At these bounds the scale's bits are those of 0 and of infinity.
    x = at_most(at_least(x, splat(-88.0f)), splat(89.0f));
    Vec biased = fma(x, splat(1.44269504f), splat(kRounder + 127)), power = biased - (kRounder + 127);
    // ln 2 in two parts, the first short enough for an exact product.
    Vec r = fma(power, splat(-0x1.7f7d1cp-20f), fma(power, splat(-0x1.62e4p-1f), x));
    Vec series = splat(1.0f / 5040);
    for (float factorial : {720.0f, 120.0f, 24.0f, 6.0f, 2.0f}) series = fma(series, r, splat(1 / factorial));
    scale = Vec(Words(biased) << 23);
    excess = fma(series, r * r, r);
  }
};

FUSEWIRE_INLINE inline Vec exp(Vec x) {
  Exponential e(x);
  return (e.excess + 1) * e.scale;
}

FUSEWIRE_INLINE inline Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

FUSEWIRE_INLINE inline Vec tanh(Vec x) {
  Exponential e(at_most(x + x, splat(20.0f)));
  Vec less_one = fma(e.scale, e.excess, e.scale - 1);
  return less_one / (less_one + 2);
}

}  // namespace fusewire
