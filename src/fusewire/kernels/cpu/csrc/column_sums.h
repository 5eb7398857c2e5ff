// Sums over any number of rows, such as a parameter's gradient.
#pragma once

#include <vector>

#include "array.h"

namespace fusewire {

// One thread's sums. Kernels add to float32 slots, which move into float64 before their error can grow.
class ColumnSums {
 public:
  explicit ColumnSums(Index slots) : slots_(slots), recent_(slots, 0.0f) {}

  float* slots() const { return recent_; }
  // To be called after each slot has had this many terms added.
  void added(Index terms);
  // Adds a term to each of the first slots.
  void add(const float* terms, Index count);
  // The slots' totals. Nothing may be added afterwards.
  Floats finish();

 private:
  Index slots_, terms_ = 0;
  Floats recent_;
  std::vector<double> totals_;
};

// Writes the sum of the threads' results, in their order.
void write_total(const std::vector<Floats>& parts, const Array& total);

}  // namespace fusewire
