#include "column_sums.h"

#include "threads.h"

namespace fusewire {

constexpr Index kMostRecentTerms = 32;

void ColumnSums::added(Index terms) {
  terms_ += terms;
  if (terms_ < kMostRecentTerms) return;
  terms_ = 0;
  totals_.resize(slots_);
  float* recent = recent_;
  for (Index slot = 0; slot < slots_; ++slot) {
    totals_[slot] += recent[slot];
    recent[slot] = 0;
  }
}

void ColumnSums::add(const float* terms, Index count) {
  each_vector(count, [terms, recent = slots()](auto at) { at.store(recent, at.load(recent) + at.load(terms)); });
  added(1);
}

Floats ColumnSums::finish() {
  float* recent = recent_;
  for (std::size_t slot = 0; slot < totals_.size(); ++slot) recent[slot] = float(totals_[slot] + recent[slot]);
  return std::move(recent_);
}

void write_total(const std::vector<Floats>& parts, const Array& total) {
  if (!total) return;
  Shares(total.size, parts.size()).run([&](int, Range columns) {
    const Index first = columns.begin, count = columns.end - first;
    float* sums = parts[0] + first;
    each_vector(count, [&](auto at) {
      CompensatedSum sum;
      for (const Floats& part : parts) sum.add(at.load(part + first));
      at.store(sums, sum.total);
    });
    total.write(first, count, sums);
  });
}

}  // namespace fusewire
