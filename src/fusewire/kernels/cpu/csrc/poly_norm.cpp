// PolyNorm. Within a row the result is a cubic in x, and its gradient a quintic, so each pass takes the row's
// sums and then evaluates a polynomial.

#include "binding.h"
#include "tiling.h"

namespace fusewire {
namespace {

// Arrays of three go by the power: x, x², x³.
struct Parameters {
  float factors[3], bias;

  Parameters(const Array& weight, const Array& given_bias) {
    weight.expect("weight", 3);
    given_bias.expect_if_given("bias", 1);
    for (int power = 0; power < 3; ++power) factors[power] = weight.scalar(2 - power);
    bias = given_bias ? given_bias.scalar() : 0;
  }
};

template <std::size_t kCount>
FUSEWIRE_INLINE inline void add_squares(Sums<kCount>& running, Vec square, Vec cube) {
  running[0] += square;
  running[1] = fma(square, square, running[1]);
  running[2] = fma(cube, cube, running[2]);
}

inline Vec inverse_norm(Vec squares, Index width, float eps) { return 1.0f / sqrt(squares * (1.0f / width) + eps); }

inline Vec cubic(Vec x, Vec a1, Vec a2, Vec a3, float bias) { return fma(fma(fma(a3, x, a2), x, a1), x, splat(bias)); }

void poly_norm_forward(Array x, Array weight, Array bias, Array gate, Array y, Index width, float eps) {
  const RowShape shape = row_shape(x, width, 1);
  gate.expect_if_given("gate", x.size);
  y.expect_output("the result", x.size);
  const Parameters parameters(weight, bias);

  Shares(shape.rows, shape.width).run([&](int, Range range) {
    with_contiguous_tile(shape, range, [&](auto& tile) {
      const float bias = parameters.bias;
      RowValues sums[3], a[3];
      while (tile.advance()) {
        const float *in = tile.read(x, 0), *gates = gate ? tile.read(gate, 1) : nullptr;
        tile.sum(sums, [=](auto at, Sums<3>& running) FUSEWIRE_INLINE {
          Vec x = at.keep(at.load(in)), square = x * x;
          add_squares(running, square, square * x);
        });
        tile.per_row([&](Whole at, Ints) {
          for (int k = 0; k < 3; ++k) {
            store(a[k] + at.index, parameters.factors[k] * inverse_norm(load(sums[k] + at.index), shape.width, eps));
          }
        });
        float* out = tile.destination(y, 2);
        const Upcoming next = tile.upcoming(x);
        tile.map(
            [=](auto at, Vec a1, Vec a2, Vec a3) FUSEWIRE_INLINE {
              at.prefetch(next);
              Vec value = cubic(at.load(in), a1, a2, a3, bias);
              at.store(out, gates ? value * at.load(gates) : value);
            },
            a[0], a[1], a[2]);
        tile.write(y, out);
      }
    });
  });
}

// The gradients of the three factors and of the bias.
using Totals = std::array<double, 4>;

Totals backward(const Array& x, const Array& dy, const Parameters& parameters, const Array& gate, const Array& dx,
                const Array& dgate, RowShape shape, float eps) {
  const Shares shares(shape.rows, shape.width);
  std::vector<Totals> parts(shares.count());
  shares.run([&](int share, Range range) {
    with_contiguous_tile(shape, range, [&](auto& tile) {
      const float bias = parameters.bias, per_element = 1.0f / shape.width;
      CompensatedSum totals[4];
      RowValues sums[7], a[3], c[3];
      while (tile.advance()) {
        const float *in = tile.read(x, 0), *incoming = tile.read(dy, 1), *gates = gate ? tile.read(gate, 2) : nullptr;
        auto ungated_gradient = [=](auto at) FUSEWIRE_INLINE {
          return gates ? at.load(incoming) * at.load(gates) : at.load(incoming);
        };
        tile.sum(sums, [=](auto at, Sums<7>& running) FUSEWIRE_INLINE {
          Vec x = at.keep(at.load(in)), square = x * x, cube = square * x, g = at.keep(ungated_gradient(at));
          add_squares(running, square, cube);
          running[3] = fma(g, x, running[3]);
          running[4] = fma(g, square, running[4]);
          running[5] = fma(g, cube, running[5]);
          running[6] += g;
        });
        tile.per_row([&](Whole at, Ints present) {
          for (int k = 0; k < 3; ++k) {
            Vec r = where(present, inverse_norm(load(sums[k] + at.index), shape.width, eps));
            // The sum of g·N(xᵏ) comes first: r³ alone would underflow for large rows.
            Vec factor = parameters.factors[k] * r, projection = where(present, load(sums[3 + k] + at.index) * r);
            store(a[k] + at.index, factor);
            store(c[k] + at.index, factor * (projection * per_element) * r * -float(k + 1));
            totals[k].add(projection);
          }
          totals[3].add(where(present, load(sums[6] + at.index)));
        });

        if (dx) {
          float* out = tile.destination(dx, 3);
          const Upcoming next_x = tile.upcoming(x), next_dy = tile.upcoming(dy);
          tile.map(
              [=](auto at, Vec a1, Vec a2, Vec a3, Vec c1, Vec c2, Vec c3) FUSEWIRE_INLINE {
                at.prefetch(next_x);
                at.prefetch(next_dy);
                Vec x = at.load(in), square = x * x, through_norms = fma(fma(c3, square, c2), square, c1) * x;
                at.store(out, fma(ungated_gradient(at), fma(fma(3 * a3, x, 2 * a2), x, a1), through_norms));
              },
              a[0], a[1], a[2], c[0], c[1], c[2]);
          tile.write(dx, out);
        }
        if (gates && dgate) {
          float* out = tile.destination(dgate, 3);
          tile.map([=](auto at, Vec a1, Vec a2, Vec a3)
                       FUSEWIRE_INLINE { at.store(out, at.load(incoming) * cubic(at.load(in), a1, a2, a3, bias)); },
                   a[0], a[1], a[2]);
          tile.write(dgate, out);
        }
      }
      for (int k = 0; k < 4; ++k) parts[share][k] = add_lanes(totals[k].total);
    });
  });
  Totals totals{};
  for (const Totals& part : parts) {
    for (int k = 0; k < 4; ++k) totals[k] += part[k];
  }
  return totals;
}

void poly_norm_backward(Array x, Array dy, Array weight, Array bias, Array gate, Array dx, Array dweight, Array dbias,
                        Array dgate, Index width, float eps) {
  const RowShape shape = row_shape(x, width, 1);
  dy.expect("the incoming gradient", x.size);
  gate.expect_if_given("gate", x.size);
  dx.expect_output("input's gradient", x.size);
  dgate.expect_output("gate's gradient", x.size);
  dweight.expect_if_given("weight", 3);
  dbias.expect_if_given("bias", 1);
  const Totals totals = backward(x, dy, Parameters(weight, bias), gate, dx, dgate, shape, eps);
  const float values[] = {float(totals[2]), float(totals[1]), float(totals[0]), float(totals[3])};
  dweight.commit(0, 3, values);
  dbias.commit(0, 1, values + 3);
}

FUSEWIRE_KERNEL(poly_norm_forward);
FUSEWIRE_KERNEL(poly_norm_backward);

}  // namespace
}  // namespace fusewire
