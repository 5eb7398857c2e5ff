#include "array.h"

#include <stdexcept>
#include <string>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "threads.h"

namespace fusewire {
namespace {

constexpr std::uintptr_t kCacheLine = 64, kHugePage = 2 << 20;
// glibc maps a block of this size anew every time.
[[maybe_unused]] constexpr std::uintptr_t kLeastFreshBytes = 32 << 20;
constexpr Index kLeastUnpadded = 4 * kLanes;

template <class From, class To>
void convert(const From* from, To* to, Index count) {
  each_vector(count, [=](auto at) { at.store(to, at.load(from)); });
}

}  // namespace

void refuse(const char* name, const char* problem) { throw std::invalid_argument(std::string(name) + " " + problem); }

Index elements_of(Index rows, Index width) {
  Index count = 0;
  require(rows >= 0 && width >= 0 && !__builtin_mul_overflow(rows, width, &count), "a shape", "is out of range");
  return count;
}

void Array::expect(const char* name, Index count) const {
  require(bool(*this), name, "must be a tensor, got None");
  if (size != count) {
    refuse(name, ("must have " + std::to_string(count) + " elements, got " + std::to_string(size)).c_str());
  }
  require(data || !size, name, "must have its memory on the CPU, got a tensor that was freed or moved");
}

void Array::expect(const char* name, Index count, Type wanted) const {
  expect(name, count);
  require(type == wanted, name, "has the wrong dtype");
}

// Faulting in a fresh result 4 KiB at a time costs several times the kernel that fills it.
void Array::prefer_huge_pages() const {
#ifdef MADV_HUGEPAGE
  std::uintptr_t start = reinterpret_cast<std::uintptr_t>(data), bytes = size * item_size();
  if (!data || bytes < 2 * kHugePage) return;
  std::uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#ifdef MADV_POPULATE_WRITE
  if (bytes < kLeastFreshBytes) return;
  // The two ends get small pages, which are cheaper in one call than one fault at a time.
  const std::uintptr_t page = sysconf(_SC_PAGESIZE), ends[][2] = {{start & -page, first}, {end, start + bytes}};
  Shares(2, kHugePage).run([&](int, Range range) {
    for (Index i = range.begin; i < range.end; ++i) {
      madvise(reinterpret_cast<void*>(ends[i][0]), ends[i][1] - ends[i][0], MADV_POPULATE_WRITE);
    }
  });
#endif
#endif
}

void Array::read(Index offset, Index count, float* to) const {
  switch (type) {
    case Type::float8:
      return convert(as<Float8>() + offset, to, count);
    case Type::int8:
      return convert(as<std::int8_t>() + offset, to, count);
    case Type::int32:
      return convert(as<std::int32_t>() + offset, to, count);
    default:
      with_floating_type(type, [&](auto typed) { convert(as<ElementOf<decltype(typed)>>() + offset, to, count); });
  }
}

void Array::write(Index offset, Index count, const float* from) const {
  with_floating_type(type, [&](auto typed) { convert(from, as<ElementOf<decltype(typed)>>() + offset, count); });
}

float Array::scalar(Index offset) const {
  float value;
  read(offset, 1, &value);
  return value;
}

void round_as(Type type, float* values, Index count) {
  if (type == Type::float32) return;
  with_floating_type(type, [=](auto typed) {
    each_vector(count, [=](auto at) { at.store(values, rounded_as<ElementOf<decltype(typed)>>(at.load(values))); });
  });
}

Floats::Floats(Index count) : memory_(new float[count + kCacheLine / sizeof(float) - 1]) {
  start_ = memory_.get() + -reinterpret_cast<std::uintptr_t>(memory_.get()) % kCacheLine / sizeof(float);
}

Parameter::Parameter(const Array& given, Index count, float otherwise, float offset) : values_(given.as<float>()) {
  if (given.type == Type::float32 && offset == 0 && count >= kLeastUnpadded) return;
  copy_ = Floats(round_up(count, kLanes), otherwise);
  float* copy = copy_;
  values_ = copy;
  if (given) given.read(0, count, copy);
  if (offset != 0) each_vector(count, [=](auto at) { at.store(copy, at.load(copy) + offset); });
}

}  // namespace fusewire
