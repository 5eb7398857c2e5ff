// The dtypes as vectors of float32, and loops over runs of them.
#pragma once

#include "vectors.h"

namespace fusewire {

enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};
// e4m3, with no infinity.
enum class Float8 : std::int8_t {};

// Adding this rounds a small number to an integer, ties to even, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;

inline Vec load(const Float16* from) { return load_halves(from); }
inline void store(Float16* to, Vec a) { store_halves(to, a); }

inline Vec load(const BFloat16* from) { return Vec(load_shorts(from) << 16); }
inline void store(BFloat16* to, Vec a) {
  Words bits = Words(a), rounded = bits + 0x7FFF + (bits >> 16 & 1);
  store_shorts(to, (a == a ? rounded : Words{} + 0x7FC00000) >> 16);
}

inline Vec load(const std::int32_t* from) {
  Ints values;
  std::memcpy(&values, from, sizeof values);
  return to_floats(values);
}

inline Vec load(const std::int8_t* from) { return to_floats(load_bytes(from)); }
// NaN becomes 127, as in the reference.
inline void store(std::int8_t* to, Vec a) {
  Vec bounded = at_least(a < 127.0f ? a : splat(127.0f), splat(-127.0f));
  store_bytes(to, Ints(bounded + kRounder) - Ints(splat(kRounder)));
}

inline Vec load(const Float8* from) {
  Ints bytes = load_bytes(from), code = bytes & 0x7F;
  Vec size = code < 8 ? to_floats(code) * 0x1p-9f : Vec((code << 20) + (120 << 23));
  Words bits = code == 0x7F ? Words{} + 0x7FC00000 : Words(size);
  return Vec(bits | (Words(bytes) & 0x80000000));
}
inline void store(Float8* to, Vec a) {
  Vec size = abs(a);
  Words bits = Words(size), normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  Words subnormal = Words(size + 0x1p14f) - Words(splat(0x1p14f));
  Words code = size < 0x1p-6f ? subnormal : size < 480.0f ? normal : Words{} + 0x7F;
  store_bytes(to, Ints(code) | (Ints(a) >> 31 & -128));
}

// The value that an element would hold.
template <class Element>
inline Vec rounded_as(Vec a) {
  Element held[kLanes];
  store(held, a);
  return load(held);
}

// Memory that is needed soon. Fetching it while results are written keeps reads and writes going together.
struct Upcoming {
  std::uintptr_t address;
  Index item_size;

  const void* element(Index index) const { return reinterpret_cast<const void*>(address + index * item_size); }
};

// A whole vector of a run.
struct Whole {
  Index index;

  template <class Element>
  Vec load(const Element* run) const {
    return fusewire::load(run + index);
  }
  template <class Element>
  void store(Element* run, Vec a) const {
    fusewire::store(run + index, a);
  }
  Vec keep(Vec a, float = 0) const { return a; }
  void prefetch(Upcoming next) const { __builtin_prefetch(next.element(index)); }
};

// The end of a run. The lanes beyond it load as 0, and `keep` replaces them.
struct Remainder {
  Index index, count;

  template <class Element>
  Vec load(const Element* run) const {
    Element held[kLanes] = {};
    std::memcpy(held, run + index, count * sizeof(Element));
    return fusewire::load(held);
  }
  template <class Element>
  void store(Element* run, Vec a) const {
    Element held[kLanes];
    fusewire::store(held, a);
    std::memcpy(run + index, held, count * sizeof(Element));
  }
  Vec keep(Vec a, float other = 0) const { return first_lanes(count) ? a : splat(other); }
  void prefetch(Upcoming) const {}
};

// Calls `body` with each Whole of a run, and then with its Remainder.
template <class Body>
FUSEWIRE_INLINE inline void each_vector(Index count, Body body) {
  Index index = 0;
  for (; index + kLanes <= count; index += kLanes) body(Whole{index});
  if (index < count) body(Remainder{index, count - index});
}

}  // namespace fusewire
