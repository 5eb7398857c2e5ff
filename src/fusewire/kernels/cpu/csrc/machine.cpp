// What Python asks of the machine, for the products that torch runs.

#include "binding.h"

namespace fusewire {
namespace {

void prefer_huge_pages(Array tensor) { tensor.prefer_huge_pages(); }

bool has_vnni() {
#ifdef __AVX512F__
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

FUSEWIRE_KERNEL(prefer_huge_pages);
FUSEWIRE_KERNEL(has_vnni);

}  // namespace
}  // namespace fusewire
