// One row times a matrix, as in decoding. It only streams the matrix, which some BLAS libraries do slowly.

#include "binding.h"
#include "tiles.h"

namespace fusewire {
namespace {

// Rows of the matrix that are read together.
constexpr int kStreams = 4;

// The matrix is stored as [outputs, terms].
template <class Element>
void dot_with_rows(const float* x, const Element* matrix, Index terms, Range outputs, float* out) {
  for (Index first = outputs.begin; first < outputs.end; first += kStreams) {
    const Element* rows[kStreams];
    for (int i = 0; i < kStreams; ++i) rows[i] = matrix + std::min(first + i, outputs.end - 1) * terms;
    auto add = [&](auto at, Sums<kStreams>& sums) FUSEWIRE_INLINE {
      for (int i = 0; i < kStreams; ++i) sums[i] = fma(at.load(x), at.load(rows[i]), sums[i]);
    };
    Sums<kStreams> sums = sum_steps<kStreams>(terms / kLanes, [&](Index step, Sums<kStreams>& running) FUSEWIRE_INLINE {
      add(Whole{step * kLanes}, running);
    });
    if (const Index rest = terms % kLanes) add(Remainder{terms - rest, rest}, sums);
    const Quad totals = add_lanes({sums[0], sums[1], sums[2], sums[3]});
    for (int i = 0; i < kStreams && first + i < outputs.end; ++i) out[first + i] = totals[i];
  }
}

// The matrix is stored as [terms, outputs].
template <class Element>
Floats add_up_rows(const float* x, const Element* matrix, Index outputs, Range terms) {
  ColumnSums sums(outputs);
  float* slots = sums.slots();
  auto add = [&](Index first, auto count) FUSEWIRE_INLINE {
    Vec factors[count()];
    for (int i = 0; i < count(); ++i) factors[i] = splat(x[first + i]);
    each_vector(outputs, [&](auto at) FUSEWIRE_INLINE {
      Vec sum{};
      for (int i = 0; i < count(); ++i) sum = fma(factors[i], at.load(matrix + (first + i) * outputs), sum);
      at.store(slots, at.load(slots) + sum);
    });
    sums.added(1);
  };
  Index term = terms.begin;
  for (; term + kStreams <= terms.end; term += kStreams) add(term, std::integral_constant<int, kStreams>());
  for (; term < terms.end; ++term) add(term, std::integral_constant<int, 1>());
  return sums.finish();
}

// `x @ matrix` in float32. A `transposed` matrix is stored column by column.
void multiply_one_row(Array x, Array matrix, Array out, bool transposed) {
  const Index terms = x.size, outputs = out.size;
  x.expect("input", terms);
  matrix.expect("weight", elements_of(terms, outputs));
  out.expect("the result", outputs, Type::float32);
  const Parameter row(x, terms, 0);
  with_floating_type(matrix.type, [&](auto typed) {
    const auto* values = matrix.as<ElementOf<decltype(typed)>>();
    if (transposed) {
      return Shares(outputs, terms).run([&](int, Range range) {
        dot_with_rows(row, values, terms, range, out.as<float>());
      });
    }
    const Shares shares(terms, outputs);
    std::vector<Floats> parts(shares.count());
    shares.run([&](int share, Range range) { parts[share] = add_up_rows(row, values, outputs, range); });
    write_total(parts, out);
  });
}

FUSEWIRE_KERNEL(multiply_one_row);

}  // namespace
}  // namespace fusewire
