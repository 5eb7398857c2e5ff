// The passes of a mixture of experts. `torch/experts.py` defines them.

#include "activations.h"
#include "binding.h"
#include "tiles.h"

namespace fusewire {
namespace {

void expect_indices(const Array& indices, Index count, Index end) {
  indices.expect("the route", count, Type::int32);
  const std::int32_t* first = indices.as<std::int32_t>();
  require(std::all_of(first, first + count, [=](Index i) { return i < end; }), "the route", "leads out of bounds");
}

// One thread's view of the rows that hold gate and up: in float32, with the expert's bias, and the gate in front.
class PackedRows {
 public:
  PackedRows(const Array& packed, const Array& bias, Index width, bool interleaved)
      : packed_(packed), bias_(bias), width_(width), interleaved_(interleaved), values_(2 * width), spare_(2 * width) {}

  const float* read(Index row, Index expert) const {
    const Index size = 2 * width_;
    const float* found = packed_.view(row * size, size, values_);
    if (bias_) {
      const float* biases = bias_.view(expert * size, size, spare_);
      float* sums = values_;
      each_vector(size, [=](auto at) { at.store(sums, at.load(found) + at.load(biases)); });
      found = sums;
    }
    if (!interleaved_) return found;
    float* apart = spare_;
    for (Index i = 0; i < width_; ++i) apart[i] = found[2 * i], apart[width_ + i] = found[2 * i + 1];
    return apart;
  }

  void write(const Array& to, Index row, const float* halves) const {
    float* pairs = spare_;
    for (Index i = 0; interleaved_ && i < width_; ++i) pairs[2 * i] = halves[i], pairs[2 * i + 1] = halves[width_ + i];
    to.write(row * 2 * width_, 2 * width_, interleaved_ ? pairs : halves);
  }

 private:
  const Array &packed_, &bias_;
  const Index width_;
  const bool interleaved_;
  const Floats values_, spare_;
};

// A NaN passes, as in torch's clamp.
FUSEWIRE_INLINE inline Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }
FUSEWIRE_INLINE inline Vec within(Vec x, float limit) { return x < -limit ? splat(-limit) : at_most(x, limit); }

// Without `grad`, only `value` is written. It may be `grad` itself.
void gate(const char* kind, bool interleaved, float limit, float offset, Array packed, Array bias, Array experts,
          Array scales, Array grad, Array value, Array dpacked, Array dscales, Index width) {
  const Index rows = row_shape(packed, 2 * width, 1).rows;
  expect_indices(experts, rows, bias ? row_shape(bias, 2 * width, 1).rows : INT32_MAX);
  scales.expect("the scales", rows, Type::float32);
  value.expect("the result", rows * width);
  value.prefer_huge_pages();
  if (grad) {
    grad.expect("the gradient", rows * width);
    dpacked.expect("the input's gradient", packed.size);
    dpacked.prefer_huge_pages();
    dscales.expect("the scales' gradient", rows, Type::float32);
  }

  with_activation(kind, [&](auto function) {
    Shares(rows, 2 * width).run([&](int, Range range) {
      const PackedRows inputs(packed, bias, width, interleaved);
      const Floats results(3 * width), spare(width);
      float *out = results, *da = out + width, *db = da + width;
      for (Index row = range.begin; row < range.end; ++row) {
        const Index expert = experts.as<std::int32_t>()[row];
        const float scale = scales.as<float>()[row];
        Vec dscale{};
        if (expert < 0) {
          std::fill_n(out, 3 * width, 0.0f);
        } else if (const float* a = inputs.read(row, expert), *b = a + width; !grad) {
          each_vector(width, [=](auto at) FUSEWIRE_INLINE {
            at.store(out, function(at_most(at.load(a), limit)).value * (within(at.load(b), limit) + offset) * scale);
          });
        } else {
          const float* incoming = grad.view(row * width, width, spare);
          each_vector(width, [=, &dscale](auto at) FUSEWIRE_INLINE {
            const Vec x = at.load(a), y = at.load(b), g = at.load(incoming), up = within(y, limit) + offset;
            const Activated found = function(at_most(x, limit));
            dscale = fma(found.value * up, g, dscale);
            at.store(out, found.value * up * scale);
            at.store(da, where(~(x > limit), g * scale * up * found.slope));
            at.store(db, where(~(abs(y) > limit), g * scale * found.value));
          });
        }
        value.write(row * width, width, out);
        if (grad) {
          inputs.write(dpacked, row, da);
          dscales.as<float>()[row] = add_lanes(dscale);
        }
      }
    });
  });
}

void combine_rows(Array x, Array rows, Array out, Index width, Index choices) {
  const Index tokens = row_shape(out, width, 1).rows;
  expect_indices(rows, elements_of(tokens, choices), row_shape(x, width, 1).rows);
  out.prefer_huge_pages();

  Shares(tokens, width * choices).run([&](int, Range range) {
    const Floats buffer(width), spare(width);
    float* sums = buffer;
    for (Index token = range.begin; token < range.end; ++token) {
      std::fill_n(sums, width, 0.0f);
      for (Index choice = token * choices; choice < (token + 1) * choices; ++choice) {
        const Index row = rows.as<std::int32_t>()[choice];
        if (row < 0) continue;
        const float* term = x.view(row * width, width, spare);
        each_vector(width, [=](auto at) { at.store(sums, at.load(sums) + at.load(term)); });
      }
      out.write(token * width, width, sums);
    }
  });
}

FUSEWIRE_KERNEL(gate);
FUSEWIRE_KERNEL(combine_rows);

}  // namespace
}  // namespace fusewire
