#include "threads.h"

#include <omp.h>

#include <exception>

namespace fusewire {

// Less work than this is not worth a thread.
constexpr Index kLeastElements = 16384;

Shares::Shares(Index units, Index elements_per_unit) : units_(units) {
  count_ = std::max<Index>(1, std::min<Index>({allowed_threads, units, units * elements_per_unit / kLeastElements}));
}

Range Shares::range(int share) const { return {units_ * share / count_, units_ * (share + 1) / count_}; }

void Shares::run(const std::function<void(int, Range)>& body) const {
  // One thread never enters OpenMP, whose pool is dead in a forked DataLoader worker.
  if (count_ == 1) return body(0, range(0));
  std::exception_ptr failure;
  // The whole team, even if some of it idles: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(allowed_threads)
  for (int share = omp_get_thread_num(); share < count_; share += omp_get_num_threads()) {
    try {
      body(share, range(share));
    } catch (...) {
#pragma omp critical(fusewire_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fusewire
