// The loss's softmax pass, which turns a chunk of logits into their gradient. `torch/loss.py` defines it.
//
// A row is read from memory once, and stays in the cache for the other two passes.

#include <cmath>

#include "binding.h"
#include "functions.h"
#include "threads.h"

namespace fusewire {
namespace {

constexpr Index kMostPlainTerms = 32 * kLanes;

// The sum of the vectors that `term` gives along a run.
template <class Term>
FUSEWIRE_INLINE inline double sum_of(Index count, Term term) {
  CompensatedSum total;
  for (Index first = 0; first < count; first += kMostPlainTerms) {
    Vec sum{};
    each_vector(std::min(kMostPlainTerms, count - first), [&](auto at) FUSEWIRE_INLINE {
      at.index += first;
      sum += at.keep(term(at));
    });
    total.add(sum);
  }
  return add_lanes(total.total);
}

float largest(const float* values, Index count) {
  Vec top = splat(-kInfinity);
  each_vector(count, [&](auto at) { top = at_least(top, at.keep(at.load(values), -kInfinity)); });
  float found = -kInfinity;
  for (int lane = 0; lane < kLanes; ++lane) found = std::max(found, float(top[lane]));
  return found;
}

// Whether `label` is the first of the largest values. It is not if any is a NaN.
bool is_first_largest(const float* values, Index count, Index label) {
  const float own = values[label];
  Ints leads = ~Ints{};
  each_vector(label, [&](auto at) { leads &= at.keep(at.load(values), -kInfinity) < own; });
  each_vector(count - label, [&](auto at) { leads &= at.keep(at.load(values + label), -kInfinity) <= own; });
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!leads[lane]) return false;
  }
  return true;
}

// Writes e = exp((z - top) · rate) to `out`, which may be `z`, and sums it. `moments`, if given, receives e · log e.
FUSEWIRE_INLINE inline double exponentiate(const float* z, Index count, float top, float rate, float* out,
                                           float* moments) {
  return sum_of(count, [=](auto at) FUSEWIRE_INLINE {
    Vec exponent = (at.load(z) - top) * rate, e = exp(exponent);
    at.store(out, e);
    // Bounded, so that a masked logit gives 0, and not 0 · -inf.
    if (moments) at.store(moments, e * at_least(exponent, splat(-256.0f)));
    return e;
  });
}

// A `softcap` of 0 means none, and `rate` is 1 / temperature. `entropy` and `correct` come together or not at all.
void softmax_loss(Array logits, Index classes, Array target, Array class_weight, Array gain, Array losses,
                  Array entropy, Array correct, Index ignore_index, float smoothing, float softcap, float rate) {
  const Index rows = target.size, pitch = logits.size / std::max<Index>(rows, 1);
  target.expect("target", rows, Type::int64);
  logits.expect("the logits", elements_of(rows, std::max(pitch, classes)));
  class_weight.expect_if_given("weight", classes);
  gain.expect_if_given("the incoming gradient", gain.size == 1 ? 1 : rows);
  losses.expect("the losses", rows, Type::float32);
  if (entropy) {
    entropy.expect("the entropies", rows, Type::float32);
    correct.expect("the correct rows", rows, Type::int8);
  }
  const Parameter class_weights(class_weight, classes, 1);
  const float *weights = class_weights, spread = smoothing / classes;
  const double soft = smoothing ? spread * sum_of(classes, [=](auto at) { return at.load(weights); }) : 0;

  Shares(rows, classes).run([&](int, Range range) {
    const Floats spare(pitch), capped(softcap ? classes : 0), slopes(softcap ? classes : 0);
    const Floats terms(entropy ? classes : 0);
    float* moments = entropy ? static_cast<float*>(terms) : nullptr;
    for (Index row = range.begin; row < range.end; ++row) {
      const Index label = target.as<std::int64_t>()[row], offset = row * pitch;
      const Index counted = label == ignore_index ? 0 : classes;
      float* out = gain ? logits.destination(offset, spare) : spare;
      losses.as<float>()[row] = 0;
      if (entropy) entropy.as<float>()[row] = 0, correct.as<std::int8_t>()[row] = 0;
      if (counted) {
        require(label >= 0 && label < classes, "target", "must be a class, or the ignore_index");
        const float* z = logits.view(offset, classes, spare);
        if (entropy) correct.as<std::int8_t>()[row] = is_first_largest(z, classes, label);
        float *bounded = capped, *slope = slopes;
        if (softcap) {
          each_vector(classes, [=](auto at) FUSEWIRE_INLINE {
            Vec t = tanh(at.load(z) / softcap);
            at.store(bounded, t * softcap);
            at.store(slope, fma(-t, t, splat(1)));
          });
          z = bounded;
        }
        const float top = largest(z, classes), hard = (1 - smoothing) * weights[label];
        double pull = hard * (double(z[label]) - top);
        if (smoothing) pull += spread * sum_of(classes, [=](auto at) { return (at.load(z) - top) * at.load(weights); });
        // The constants give the usual call a loop without the two options.
        const double total = rate == 1 && !moments ? exponentiate(z, classes, top, 1, out, nullptr)
                                                   : exponentiate(z, classes, top, rate, out, moments);
        losses.as<float>()[row] = float((hard + soft) * std::log(total) - pull * rate);
        if (entropy) {
          const double moment = sum_of(classes, [=](auto at) { return at.load(moments); });
          entropy.as<float>()[row] = float(std::log(total) - moment / total);
        }
        if (!gain) continue;

        const float row_gain = gain.scalar(gain.size == 1 ? 0 : row);
        const double share = (hard + soft) / total;
        const float at_label = float((out[label] * share - hard - spread * weights[label]) * row_gain);
        const float factor = float(share * row_gain), lift = -spread * row_gain;
        each_vector(classes, [=](auto at) FUSEWIRE_INLINE {
          Vec gradient = at.load(out) * factor;
          if (smoothing) gradient = fma(at.load(weights), splat(lift), gradient);
          at.store(out, softcap ? gradient * at.load(slope) : gradient);
        });
        out[label] = softcap ? at_label * slope[label] : at_label;
      }
      if (!gain) continue;
      std::fill(out + counted, out + pitch, 0.0f);
      logits.commit(offset, pitch, out);
    }
  });
}

FUSEWIRE_KERNEL(softmax_loss);

}  // namespace
}  // namespace fusewire
