// Vectors of the instruction set being compiled for. Arithmetic is the compiler's own.
//
// Each set's header adds the rest:
//   at_least, at_most    keep a NaN in their first argument
//   *_halves             float16;  *_shorts  unsigned 16 bits;  *_bytes  signed 8 bits
//   load_quads, quad_of  a vector as runs of four lanes
//   zip_*, *_pairs       shuffles within each quad
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>

#define FUSEWIRE_INLINE __attribute__((always_inline))

namespace fusewire {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Index = std::int64_t;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

}  // namespace fusewire

#if defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#else
#include "neon.h"
#endif

namespace fusewire {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Adding zero would turn -0 into +0, and so would cost an instruction.
inline Vec splat(float value) { return value - Vec{}; }
inline Vec to_floats(Ints a) { return __builtin_convertvector(a, Vec); }
inline Vec abs(Vec a) { return Vec(Ints(a) & 0x7FFFFFFF); }
inline Vec where(Ints mask, Vec a) { return Vec(mask & Ints(a)); }
inline Ints is_finite(Vec a) { return abs(a) < kInfinity; }

inline Ints lane_numbers() {
  constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints numbers;
  std::memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}
inline Ints first_lanes(Index count) { return lane_numbers() < std::int32_t(std::min<Index>(count, kLanes)); }

// Unlike memcpy, these tell the compiler that only floats change, so that it keeps pointers in registers.
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef float LooseQuad __attribute__((vector_size(16), aligned(4)));
inline Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
inline void store(float* to, Vec a) { *reinterpret_cast<LooseVec*>(to) = a; }
inline void store_quad(float* to, Quad a) { *reinterpret_cast<LooseQuad*>(to) = a; }

template <int kFirst = 0>
inline Quad add_quads(Vec a) {
  if constexpr (kFirst + 1 == kLanes / 4) {
    return quad_of<kFirst>(a);
  } else {
    return quad_of<kFirst>(a) + add_quads<kFirst + 1>(a);
  }
}

// Lane i is the sum of all of a[i].
inline Quad add_lanes(const Vec (&a)[4]) {
  Vec front = zip_low(a[0], a[1]) + zip_high(a[0], a[1]), back = zip_low(a[2], a[3]) + zip_high(a[2], a[3]);
  return add_quads(low_pairs(front, back) + high_pairs(front, back));
}

inline double add_lanes(Vec a) {
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += a[lane];
  return sum;
}

// Transposes the 4×4 block that each quad of the four vectors forms.
inline void transpose_quads(Vec (&a)[4]) {
  Vec front_low = zip_low(a[0], a[1]), front_high = zip_high(a[0], a[1]);
  Vec back_low = zip_low(a[2], a[3]), back_high = zip_high(a[2], a[3]);
  a[0] = low_pairs(front_low, back_low);
  a[1] = high_pairs(front_low, back_low);
  a[2] = low_pairs(front_high, back_high);
  a[3] = high_pairs(front_high, back_high);
}

// Kahan's sum, whose error does not grow with the number of terms.
struct CompensatedSum {
  Vec total{}, excess{};

  void add(Vec term) {
    Vec corrected = term - excess, next = total + corrected;
    excess = where(is_finite(next), (next - total) - corrected);
    total = next;
  }
};

}  // namespace fusewire
