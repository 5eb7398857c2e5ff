// AdamW and StableAdamW. `torch/multi_tensor.py` defines the step.

#include <nanobind/stl/tuple.h>

#include <cmath>

#include "hashing.h"
#include "pieces.h"

namespace fusewire {
namespace {

// As `adamw_work.Settings` and `adamw_work.Slots`.
using Settings = std::tuple<double, double, double, double, double, bool, bool>;
using Numbers = std::vector<Index>;
using Slots = std::tuple<Arrays, Arrays, Arrays, Arrays, Arrays, Numbers, Numbers, Numbers>;
enum Column { kParams, kFirsts, kSeconds, kLargests, kSteps, kGroups, kPlaces, kFullSizes };

// The numbers of one tensor's coming step.
struct Step {
  float count, factor, beta1, new1, beta2, new2, eps, correction, decay, rate;
  bool rounds_randomly;

  // The new second moment, and the one that the step divides by.
  std::pair<Vec, Vec> second_moments(Vec grad, Vec second, const Vec* largest) const {
    second = fma(grad * new2, grad, second * beta2);
    return {second, largest ? at_least(second, *largest) : second};
  }
};

void check(const Slots& slots, const Arrays& grads, std::size_t groups) {
  std::apply([&](auto&... column) { require(((column.size() == grads.size()) && ...), "the state", "is incomplete"); },
             slots);
  for (std::size_t i = 0; i < grads.size(); ++i) {
    const Array &grad = grads[i], &largest = std::get<kLargests>(slots)[i];
    std::get<kParams>(slots)[i].expect("a parameter", grad.size, grad.type);
    std::get<kFirsts>(slots)[i].expect("exp_avg", grad.size, grad.type);
    std::get<kSeconds>(slots)[i].expect("exp_avg_sq", grad.size, grad.type);
    if (largest) largest.expect("max_exp_avg_sq", grad.size, grad.type);
    std::get<kSteps>(slots)[i].expect("step", 1, Type::float32);
    require(std::size_t(std::get<kGroups>(slots)[i]) < groups, "a parameter's group", "is missing");
  }
}

std::vector<Step> prepare(const Slots& slots, const Arrays& grads, const std::vector<Settings>& groups, float factor,
                          const Array& ratio_sums) {
  check(slots, grads, groups.size());
  ratio_sums.expect_if_given("the ratios", grads.size());
  std::vector<Step> steps;
  for (std::size_t i = 0; i < grads.size(); ++i) {
    auto [lr, beta1, beta2, eps, weight_decay, maximize, rounds_randomly] = groups[std::get<kGroups>(slots)[i]];
    if (ratio_sums) {
      lr /= std::max(std::sqrt(ratio_sums.scalar(i) / std::max<Index>(std::get<kFullSizes>(slots)[i], 1)), 1.0f);
    }
    const double count = std::get<kSteps>(slots)[i].scalar() + 1.0;
    steps.push_back({float(count), maximize ? -factor : factor, float(beta1), float(1 - beta1), float(beta2),
                     float(1 - beta2), float(eps), float(1 / std::sqrt(1 - std::pow(beta2, count))),
                     float(1 - lr * weight_decay), float(lr / (1 - std::pow(beta1, count))), rounds_randomly});
  }
  return steps;
}

// StableAdamW: each tensor's sum of g² over the new, corrected second moment.
void adamw_ratios(const Slots& slots, const Arrays& grads, const std::vector<Settings>& groups, float factor,
                  Array sums) {
  sums.expect("the ratios", grads.size(), Type::float32);
  const std::vector<Step> steps = prepare(slots, grads, groups, factor, {});
  const Pieces pieces(grads);
  std::vector<std::vector<double>> parts(pieces.shares(), std::vector<double>(grads.size()));
  pieces.run([&](int share, Piece piece, auto typed) {
    using Element = ElementOf<decltype(typed)>;
    const Element *grad = piece.of<Element>(grads), *second = piece.of<Element>(std::get<kSeconds>(slots));
    const Element* largest = piece.of<Element>(std::get<kLargests>(slots));
    const Step step = steps[piece.tensor];
    Vec sum{};
    each_vector(piece.count, [&](auto at) FUSEWIRE_INLINE {
      Vec g = at.load(grad) * step.factor, top = largest ? at.load(largest) : Vec{};
      Vec divisor = step.second_moments(g, at.load(second), largest ? &top : nullptr).second;
      Vec ratio = g * g / at_least(divisor * (step.correction * step.correction), splat(step.eps * step.eps));
      sum += where(ratio == ratio, ratio);
    });
    parts[share][piece.tensor] += add_lanes(sum);
  });
  for (std::size_t i = 0; i < grads.size(); ++i) {
    double sum = 0;
    for (const std::vector<double>& part : parts) sum += part[i];
    sums.as<float>()[i] = float(sum);
  }
}

// To bfloat16, up or down with a probability that keeps the mean.
inline Vec rounded_randomly(Vec value, std::uint32_t key, Index position) {
  return is_finite(value) ? Vec((Words(value) + (sequence(key, position) & 0xFFFF)) & 0xFFFF0000) : value;
}

// The step itself. Returns the gradients' statistics.
std::pair<double, bool> adamw_update(const Slots& slots, const Arrays& grads, const std::vector<Settings>& groups,
                                     float factor, Array ratio_sums) {
  const std::vector<Step> steps = prepare(slots, grads, groups, factor, ratio_sums);
  const Pieces pieces(grads);
  std::vector<Statistics> parts(pieces.shares());
  pieces.run([&](int share, Piece piece, auto typed) {
    using Element = ElementOf<decltype(typed)>;
    const Element* grad = piece.of<Element>(grads);
    Element* const held[] = {piece.of<Element>(std::get<kParams>(slots)), piece.of<Element>(std::get<kFirsts>(slots)),
                             piece.of<Element>(std::get<kSeconds>(slots)),
                             piece.of<Element>(std::get<kLargests>(slots))};
    const Step step = steps[piece.tensor];
    const bool randomly = std::is_same_v<Element, BFloat16> && step.rounds_randomly;
    const std::uint32_t salt = mix(std::uint32_t(Index(step.count))) + 4 * std::get<kPlaces>(slots)[piece.tensor];
    Statistics::Running running;
    each_vector(piece.count, [&](auto at) FUSEWIRE_INLINE {
      auto update = [&](Column column, Vec value) FUSEWIRE_INLINE {
        at.store(held[column], randomly ? rounded_randomly(value, mix(salt + column), piece.start + at.index) : value);
      };
      Vec g = at.load(grad) * step.factor, top = held[kLargests] ? at.load(held[kLargests]) : Vec{};
      Vec first = fma(g, splat(step.new1), at.load(held[kFirsts]) * step.beta1);
      auto [second, divisor] = step.second_moments(g, at.load(held[kSeconds]), held[kLargests] ? &top : nullptr);
      Vec change = first / fma(sqrt(divisor), splat(step.correction), splat(step.eps));
      update(kParams, fma(change, splat(-step.rate), at.load(held[kParams]) * step.decay));
      update(kFirsts, first);
      update(kSeconds, second);
      if (held[kLargests]) update(kLargests, divisor);
      running.add(g);
    });
    parts[share].add(running);
  });
  for (std::size_t i = 0; i < steps.size(); ++i) *std::get<kSteps>(slots)[i].as<float>() = steps[i].count;
  return Statistics::total(parts);
}

FUSEWIRE_KERNEL(adamw_ratios);
FUSEWIRE_KERNEL(adamw_update);

}  // namespace
}  // namespace fusewire
