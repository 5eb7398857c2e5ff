// Sharing work among OpenMP's threads, which are torch's own.
#pragma once

#include <functional>

#include "vectors.h"

namespace fusewire {

// `torch.get_num_threads()`, as the calling thread last saw it.
inline thread_local int allowed_threads = 1;

struct Range {
  Index begin, end;
};

// Units of work, such as rows, cut into one run per thread. The cut depends on nothing but the sizes and the
// thread count, so that sums come out the same on every run.
class Shares {
 public:
  Shares(Index units, Index elements_per_unit);

  int count() const { return count_; }
  // Calls `body(share, range)` for each share. An exception in any is thrown here.
  void run(const std::function<void(int, Range)>& body) const;

 private:
  Range range(int share) const;

  Index units_;
  int count_;
};

}  // namespace fusewire
