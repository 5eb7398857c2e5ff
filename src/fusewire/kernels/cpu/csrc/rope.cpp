// Rotary embeddings, and their transpose. `torch/rope.py` defines them.

#include "binding.h"
#include "tiles.h"

namespace fusewire {
namespace {

// In memory, `x` and `out` are [batch, outer, length, inner, dim], with the heads in one of outer and inner.
// The tables are [batches, positions, width], where either of the first two may be 1.
void rotate(Array x, Array cos, Array sin, Array out, Index outer, Index length, Index inner, Index dim,
            Index positions, Index width, bool transpose) {
  const Index rows_per_batch = elements_of(elements_of(outer, length), inner), half = width / 2;
  const Index rows = row_shape(x, dim, rows_per_batch).rows, table_size = elements_of(positions, width);
  const bool shared = cos.size == table_size;
  require(width <= dim && width % 2 == 0 && (positions == 1 || positions == length), "cos", "does not fit q and k");
  cos.expect("cos", shared ? table_size : elements_of(rows / rows_per_batch, table_size));
  sin.expect("sin", cos.size);
  out.expect("the result", x.size, x.type);
  out.prefer_huge_pages();
  const Parameter cosines(cos, cos.size, 0), sines(sin, sin.size, 0);

  with_floating_type(x.type, [&](auto typed) {
    using Element = ElementOf<decltype(typed)>;
    Shares(rows / inner, inner * dim).run([&](int, Range range) {
      for (Index group = range.begin; group < range.end; ++group) {
        const Index table = (shared ? 0 : group / (outer * length)) * table_size + group % positions * width;
        const float *c = cosines + table, *s = sines + table;
        const float *into_front = transpose ? s + half : s, *into_back = transpose ? s : s + half;
        const float sign = transpose ? -1 : 1;
        for (Index row = group * inner; row < (group + 1) * inner; ++row) {
          const Element* from = x.as<Element>() + row * dim;
          Element* to = out.as<Element>() + row * dim;
          each_vector(half, [=](auto at) FUSEWIRE_INLINE {
            Vec front = at.load(from), back = at.load(from + half);
            at.store(to, fma(front, at.load(c), back * at.load(into_front) * -sign));
            at.store(to + half, fma(back, at.load(c + half), front * at.load(into_back) * sign));
          });
          std::copy(from + width, from + dim, to + width);
        }
      }
    });
  });
}

FUSEWIRE_KERNEL(rotate);

}  // namespace
}  // namespace fusewire
