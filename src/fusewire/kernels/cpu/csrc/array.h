// A tensor as kernels see it, and working memory.
#pragma once

#include <memory>
#include <type_traits>

#include "elements.h"

namespace fusewire {

enum class Type { absent, float32, bfloat16, float16, float8, int8, int32, int64 };

[[noreturn]] void refuse(const char* name, const char* problem);

inline void require(bool condition, const char* name, const char* problem) {
  if (!condition) refuse(name, problem);
}

// The elements of a matrix, whose sizes come from outside.
Index elements_of(Index rows, Index width);

// The elements of a tensor that has no gaps in memory, or of None.
struct Array {
  void* data = nullptr;
  Type type = Type::absent;
  Index size = 0;

  explicit operator bool() const { return type != Type::absent; }
  Index item_size() const {
    constexpr Index kSizes[] = {0, 4, 2, 2, 1, 1, 4, 8};
    return kSizes[int(type)];
  }
  template <class Element>
  Element* as() const {
    return static_cast<Element*>(data);
  }

  // Kernels check all that they index by: a tensor's memory can be swapped or freed between forward and backward.
  void expect(const char* name, Index count) const;
  void expect(const char* name, Index count, Type wanted) const;
  void expect_if_given(const char* name, Index count) const {
    if (*this) expect(name, count);
  }
  // For a result that is about to be written in full.
  void expect_output(const char* name, Index count) const {
    expect_if_given(name, count);
    prefer_huge_pages();
  }
  void prefer_huge_pages() const;

  void read(Index offset, Index count, float* to) const;
  void write(Index offset, Index count, const float* from) const;
  float scalar(Index offset = 0) const;

  // Kernels compute on float32. They reach it in place, and other types through `spare`, which stays in the cache.
  const float* view(Index offset, Index count, float* spare) const {
    if (type == Type::float32) return as<float>() + offset;
    read(offset, count, spare);
    return spare;
  }
  float* destination(Index offset, float* spare) const { return type == Type::float32 ? as<float>() + offset : spare; }
  void commit(Index offset, Index count, const float* values) const {
    if (*this && values != destination(offset, nullptr)) write(offset, count, values);
  }
};

// Calls `body` with a null pointer to the type's elements.
template <class Body>
FUSEWIRE_INLINE inline void with_floating_type(Type type, Body body) {
  switch (type) {
    case Type::float32:
      return body(static_cast<float*>(nullptr));
    case Type::bfloat16:
      return body(static_cast<BFloat16*>(nullptr));
    case Type::float16:
      return body(static_cast<Float16*>(nullptr));
    default:
      refuse("a tensor", "must be float32, bfloat16 or float16");
  }
}

template <class Pointer>
using ElementOf = std::remove_pointer_t<Pointer>;

// Gives floats the values that they would have in `type`.
void round_as(Type type, float* values, Index count);

// Uninitialised floats that start on a cache line.
class Floats {
 public:
  Floats() = default;
  explicit Floats(Index count);
  Floats(Index count, float value) : Floats(count) { std::fill_n(start_, count, value); }

  operator float*() const { return start_; }

 private:
  std::unique_ptr<float[]> memory_;
  float* start_ = nullptr;
};

// A parameter in float32, plus `offset`. One that is absent holds `otherwise` throughout. One of up to four vectors
// can be read in whole vectors.
class Parameter {
 public:
  Parameter(const Array& given, Index count, float otherwise, float offset = 0);

  operator const float*() const { return values_; }

 private:
  Floats copy_;
  const float* values_;
};

}  // namespace fusewire
