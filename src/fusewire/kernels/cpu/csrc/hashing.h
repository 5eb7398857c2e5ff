// Random bits. `fusewire.kernels.torch.hashing` defines them.
#pragma once

#include "vectors.h"

namespace fusewire {

// For one word or a vector of them.
template <class Bits>
inline Bits mix(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
  return bits ^ bits >> 16;
}

// The words of a key's sequence from `position` on.
inline Words sequence(std::uint32_t key, Index position) {
  return mix(key + (Words(lane_numbers()) + std::uint32_t(position)) * 0x9E3779B9u);
}

}  // namespace fusewire
