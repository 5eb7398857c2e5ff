// The dropout mask. `fusewire.kernels.torch.dropout` defines it.
#pragma once

#include "hashing.h"
#include "tiling.h"

namespace fusewire {

class Dropout {
 public:
  Dropout(const Array& seed, std::int32_t threshold, float scale) : on_(seed), threshold_(threshold), scale_(scale) {
    if (!on_) return;
    seed.expect("seed", 1, Type::int64);
    seed_ = *seed.as<std::uint64_t>();
  }

  void apply(Index row, Index width, float* values) const {
    const std::uint32_t key = mix(mix(std::uint32_t(row ^ seed_)) + std::uint32_t(seed_ >> 32));
    each_vector(width, [&](auto at) {
      // A product, as in torch, so that a dropped infinity still reaches the loss scaler as NaN.
      at.store(values, at.load(values) * where(Ints(sequence(key, at.index) >> 8) >= threshold_, splat(scale_)));
    });
  }

  void apply(const Tile& tile, float* values) const {
    for (Index row = 0; on_ && row < tile.rows(); ++row) {
      apply(tile.first() + row, tile.width(), values + row * tile.width());
    }
  }

  explicit operator bool() const { return on_; }

 private:
  bool on_;
  std::int32_t threshold_;
  float scale_;
  std::uint64_t seed_ = 0;
};

}  // namespace fusewire
