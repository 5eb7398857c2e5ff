// Measuring, scaling and zeroing lists of tensors, and moving a loss scale on. `torch/multi_tensor.py` defines them.

#include <cmath>

#include "pieces.h"

namespace fusewire {
namespace {

// The statistics of the tensors times `factor`. With `write`, the tensors keep those values.
std::pair<double, bool> measure(const Arrays& tensors, float factor, bool write) {
  const Pieces pieces(tensors);
  std::vector<Statistics> parts(pieces.shares());
  pieces.run([&](int share, Piece piece, auto typed) {
    using Element = ElementOf<decltype(typed)>;
    Element* values = piece.of<Element>(tensors);
    Statistics::Running running;
    each_vector(piece.count, [&, factor, stores = write && factor != 1](auto at) FUSEWIRE_INLINE {
      Vec value = at.load(values) * factor;
      if (stores) at.store(values, value);
      running.add(at.keep(stores ? rounded_as<Element>(value) : value));
    });
    parts[share].add(running);
  });
  return Statistics::total(parts);
}

void zero_all(const Arrays& tensors) {
  Pieces(tensors).run([&](int, Piece piece, auto typed) {
    std::memset(piece.of<ElementOf<decltype(typed)>>(tensors), 0, piece.count * sizeof(*typed));
  });
}

void update_scale(bool overflow, Array scale, Array good, Array bad, Index growth_interval, Index backoff_interval,
                  double growth_factor, double backoff_factor, double min_scale) {
  scale.expect("scale", 1, Type::float32);
  good.expect("good_steps", 1, Type::int32);
  bad.expect("bad_steps", 1, Type::int32);
  std::int32_t &counter = *(overflow ? bad : good).as<std::int32_t>(),
               &other = *(overflow ? good : bad).as<std::int32_t>();
  const bool is_due = counter + Index(1) >= (overflow ? backoff_interval : growth_interval);
  counter = is_due ? 0 : counter + 1;
  other = 0;
  if (!is_due) return;
  float& value = *scale.as<float>();
  const float next = float(overflow ? std::max(value * backoff_factor, min_scale) : value * growth_factor);
  if (overflow || std::isfinite(next)) value = next;
}

FUSEWIRE_KERNEL(measure);
FUSEWIRE_KERNEL(zero_all);
FUSEWIRE_KERNEL(update_scale);

}  // namespace
}  // namespace fusewire
