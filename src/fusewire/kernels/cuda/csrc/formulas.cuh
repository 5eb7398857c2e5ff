// What an epilogue computes for one element. The activations are those of `kernels/triton/functions.py`.
#pragma once
#include "ptx.cuh"

constexpr float LOG2_E = 1.4426950408889634f, ROOT_2_OVER_PI = 0.7978845608028654f, CUBIC = 0.044715f;

struct Activation {
  float value, slope;
};

INLINE float sigmoid(float x) { return reciprocal(1 + fast_exp2(x * -LOG2_E)); }

INLINE Activation gelu(float x) {
  float bell = fast_exp2(x * x * (-0.5f * LOG2_E)), t = reciprocal(1 + 0.2316419f * fabsf(x));
  float tail =
      ((((0.5307027145f * t - 0.7265760135f) * t + 0.7107068705f) * t - 0.142248368f) * t + 0.127414796f) * t * bell;
  float cdf = x < 0 ? tail : 1 - tail;
  return {x * cdf, cdf + x * bell * (0.5f * ROOT_2_OVER_PI)};
}

INLINE Activation gelu_tanh(float x) {
  float square = x * x, inner = x * (square * (CUBIC * ROOT_2_OVER_PI) + ROOT_2_OVER_PI);
  float gate = HARDWARE_TANH ? 0.5f * fast_tanh(inner) + 0.5f : sigmoid(2 * inner), value = x * gate;
  return {value, gate + value * (1 - gate) * (square * (6 * CUBIC * ROOT_2_OVER_PI) + 2 * ROOT_2_OVER_PI)};
}

INLINE Activation swish(float x, float steepness) {
  float gate = sigmoid(x * steepness), value = x * gate;
  return {value, gate + value * steepness * (1 - gate)};
}

INLINE Activation identity(float x) { return {x, 1}; }
INLINE Activation silu(float x) { return swish(x, 1); }
INLINE Activation quick_gelu(float x) { return swish(x, 1.702f); }
// Forward has kept the slope itself.
INLINE Activation dact(float slope) { return {0, slope}; }

struct Element {
  // The product and its second half, with their biases and addends.
  float product, second_product;
  // What forward has kept, and the router's weight for this row or 1.
  float gate, up, weight;
};

// The compiler drops each result that is not stored.
struct Results {
  float outputs[3], row_sum;
};

INLINE Results plain(Element e) { return {{e.product}}; }

// The activation's input, the second half or else the slope, and the hidden value.
INLINE Results activation(Element e) {
  Activation a = ACTIVATION(e.product);
  if (HALVES == 2) return {{e.product, e.second_product, a.value * e.second_product * e.weight}};
  return {{e.product, a.slope, a.value}};
}

// The gradients of gate and up, and the hidden value again. A row's sum is the gradient of its weight.
INLINE Results gradient(Element e) {
  Activation a = ACTIVATION(e.gate);
  float weighted = e.product * e.weight, hidden = a.value * e.up;
  return {{weighted * (a.slope * e.up), weighted * a.value, hidden * e.weight}, e.product * hidden};
}
