// LayerNorm (`center`) and RMSNorm, with an optional dropout and residual before them.
//
// Backward recomputes the statistics from the rows that it has to read anyway. Sums are taken about a pivot, and
// the `shift` from there to the mean is removed afterwards: rows far from zero lose no digits.

#include "binding.h"
#include "dropout.h"
#include "tiling.h"

namespace fusewire {
namespace {

// The sums of a row, with d = x - pivot and g = dy · weight. Forward needs the first two.
enum Term { kSquares, kDeviations, kGradients, kProducts };

// Narrower rows are so often far from zero, for their spread, that finding their mean first is quicker.
constexpr Index kLeastHopefulWidth = 8;
// A pivot of 0 serves while the mean square is at most this many times the variance.
constexpr float kMostCancellation = 4;

void add_residual(Tile& tile, const Array& x, const Array& residual, const Dropout& dropout, const Array& total) {
  const Index offset = tile.offset(), size = tile.size();
  const float* kept = tile.buffer(0);
  if (dropout) {
    x.read(offset, size, tile.buffer(0));
    dropout.apply(tile, tile.buffer(0));
  } else {
    kept = x.view(offset, size, tile.buffer(0));
  }
  const float* addend = residual.view(offset, size, tile.buffer(1));
  float* sum = total.destination(offset, tile.buffer(0));
  each_vector(size, [=](auto at) { at.store(sum, at.load(kept) + at.load(addend)); });
  total.commit(offset, size, sum);
}

// Chooses the pivots, and takes the sums of `terms` about them. Most rows can do with 0, and so with one pass.
template <class AnyTile, std::size_t kCount, class Terms>
FUSEWIRE_INLINE inline void sum_about_pivot(const AnyTile& tile, const float* x, bool center, RowValues& pivot,
                                            RowValues (&sums)[kCount], Terms terms) {
  const float share = 1.0f / tile.width();
  bool settled = !center;
  if (center && tile.width() < kLeastHopefulWidth) {
    RowValues totals[1];
    tile.sum(totals, [=](auto at, Sums<1>& running) FUSEWIRE_INLINE { running[0] += at.keep(at.load(x)); });
    tile.per_row([&](Whole at, Ints) { store(pivot + at.index, load(totals[0] + at.index) * share); });
    settled = true;
  } else {
    tile.per_row([&](Whole at, Ints) { store(pivot + at.index, Vec{}); });
  }
  while (true) {
    tile.sum(sums, terms, pivot);
    if (settled) return;
    Ints cancelling{};
    tile.per_row([&](Whole at, Ints present) {
      Vec mean = load(sums[kDeviations] + at.index) * share;
      Vec margin = load(sums[kSquares] + at.index) * share - kMostCancellation / (kMostCancellation - 1) * mean * mean;
      Ints far = present & ~((margin >= 0) & (margin < kInfinity));
      store(pivot + at.index, where(far, mean));
      cancelling |= far;
    });
    if (!any(cancelling)) return;
    settled = true;
  }
}

// Taking sums would leave the memory idle, so it fetches the lines that the results go to. Narrower rows are bound by
// their arithmetic, and only lose by it.
template <class AnyTile, class At>
FUSEWIRE_INLINE inline void prefetch_result(At at, Upcoming result) {
  if constexpr (std::is_same_v<AnyTile, WideTile&>) at.prefetch(result);
}

struct Moments {
  Vec shift, std;
};

inline Moments moments(const RowValues* sums, Index row, Index width, bool center, float eps) {
  // A true quotient, so that a constant row's shift is exactly its deviation.
  Vec shift = center ? load(sums[kDeviations] + row) / float(width) : Vec{};
  Vec variance = fma(-shift, shift, load(sums[kSquares] + row) * (1.0f / width));
  return {shift, sqrt(at_least(variance, Vec{}) + eps)};
}

void norm_forward(Array x, Array residual, Array weight, Array bias, Array seed, Array y, Array total, Array mean,
                  Array std, Index width, Index inner, bool center, float eps, float weight_offset,
                  std::int32_t threshold, float scale) {
  const RowShape shape = row_shape(x, width, inner);
  weight.expect_if_given("weight", width);
  bias.expect_if_given("bias", width);
  y.expect_output("the result", x.size);
  if (residual) {
    require(inner == 1 && total, "residual", "needs rows that lie side by side, and a tensor for the sum");
    residual.expect("residual", x.size);
    total.expect_output("the sum", x.size);
  }
  mean.expect_output("the mean", shape.rows);
  std.expect_output("the deviation", shape.rows);
  const Dropout dropout(seed, threshold, scale);
  const Parameter weights(weight, width, 1, weight_offset), biases(bias, width, 0);

  Shares(shape.rows, width).run([&](int, Range range) {
    with_any_tile(shape, range, [&](auto& tile) {
      const float *w = weights, *b = biases;
      RowValues pivot, sums[2], rstd, bias_of_row;
      while (tile.advance()) {
        // The sum is normalised as it is stored, since that is what backward sees.
        if (residual) add_residual(tile, x, residual, dropout, total);
        const float* in = tile.read(residual ? total : x, 0);
        const Upcoming result = tile.place_in(y);
        sum_about_pivot(tile, in, center, pivot, sums, [=](auto at, Sums<2>& running, Vec pivot) FUSEWIRE_INLINE {
          prefetch_result<decltype(tile)>(at, result);
          Vec d = at.keep(at.load(in) - pivot);
          running[kSquares] = fma(d, d, running[kSquares]);
          running[kDeviations] += d;
        });
        tile.per_row([&](Whole at, Ints) {
          const Moments row = moments(sums, at.index, width, center, eps);
          Vec inverse = 1.0f / row.std;
          store(rstd + at.index, inverse);
          store(bias_of_row + at.index, -row.shift * inverse);
          if (!mean) return;
          store(sums[0] + at.index, load(pivot + at.index) + row.shift);
          store(sums[1] + at.index, row.std);
        });
        mean.commit(tile.first(), tile.rows(), sums[0]);
        std.commit(tile.first(), tile.rows(), sums[1]);

        float* out = tile.destination(y, 1);
        const Upcoming next = tile.upcoming(x);
        tile.map(
            [=](auto at, Vec pivot, Vec rstd, Vec bias_of_row) FUSEWIRE_INLINE {
              at.prefetch(next);
              at.store(out, fma(fma(at.load(in) - pivot, rstd, bias_of_row), at.parameter(w), at.parameter(b)));
            },
            pivot, rstd, bias_of_row);
        tile.write(y, out);
      }
    });
  });
}

// From the gradient of the norm's input, by rows, to those of the two addends.
void pass_to_addends(Tile& tile, float* gradient, const Array& dsum, const Dropout& dropout, const Array& dx,
                     const Array& dresidual) {
  const Index offset = tile.offset(), size = tile.size();
  if (dsum) {
    const float* addend = dsum.view(offset, size, tile.buffer(0));
    each_vector(size, [=](auto at) { at.store(gradient, at.load(gradient) + at.load(addend)); });
  }
  dresidual.commit(offset, size, gradient);
  if (dx) dropout.apply(tile, gradient);
  dx.commit(offset, size, gradient);
}

void norm_backward(Array x, Array dy, Array dsum, Array weight, Array seed, Array dx, Array dresidual, Array dweight,
                   Array dbias, Index width, Index inner, bool center, float eps, float weight_offset,
                   std::int32_t threshold, float scale) {
  const RowShape shape = row_shape(x, width, inner);
  dy.expect("the incoming gradient", x.size);
  dsum.expect_if_given("the sum's gradient", x.size);
  weight.expect_if_given("weight", width);
  dx.expect_output("input's gradient", x.size);
  dresidual.expect_output("residual's gradient", x.size);
  dweight.expect_if_given("weight", width);
  dbias.expect_if_given("bias", width);
  const Dropout dropout(seed, threshold, scale);
  const bool has_addends = dsum || dresidual || dropout;
  const Parameter weights(weight, width, 1, weight_offset);
  const Shares shares(shape.rows, width);
  std::vector<Floats> dweights(shares.count()), dbiases(shares.count());

  shares.run([&](int share, Range range) {
    with_any_tile(shape, range, [&](auto& tile) {
      const float* w = weights;
      const float per_element = 1.0f / width;
      ColumnSums columns[2] = {tile.column_sums(), tile.column_sums()};
      RowValues pivot, sums[4], rstd, bias_of_row, mean_gradient, slope;
      while (tile.advance()) {
        const float *in = tile.read(x, 0), *incoming = tile.read(dy, 1);
        const Upcoming result = tile.place_in(dx ? dx : x);
        sum_about_pivot(tile, in, center, pivot, sums, [=](auto at, Sums<4>& running, Vec pivot) FUSEWIRE_INLINE {
          prefetch_result<decltype(tile)>(at, result);
          Vec d = at.keep(at.load(in) - pivot), g = at.keep(at.load(incoming) * at.parameter(w));
          running[kSquares] = fma(d, d, running[kSquares]);
          running[kDeviations] += d;
          running[kGradients] += g;
          running[kProducts] = fma(g, d, running[kProducts]);
        });
        tile.per_row([&](Whole at, Ints present) {
          const Moments row = moments(sums, at.index, width, center, eps);
          Vec inverse = where(present, 1.0f / row.std);
          Vec g = center ? load(sums[kGradients] + at.index) * per_element : Vec{};
          store(rstd + at.index, inverse);
          store(bias_of_row + at.index, -row.shift * inverse);
          store(mean_gradient + at.index, g);
          store(slope + at.index, -fma(-row.shift, g, load(sums[kProducts] + at.index) * per_element) * inverse);
        });

        float* out = tile.destination(dx, 2);
        const Upcoming next_x = tile.upcoming(x), next_dy = tile.upcoming(dy);
        auto gradients = [=](auto at, Vec pivot, Vec rstd, Vec bias_of_row, Vec mean_gradient, Vec slope)
                             FUSEWIRE_INLINE {
                               at.prefetch(next_x);
                               at.prefetch(next_dy);
                               Vec normalised = fma(at.load(in) - pivot, rstd, bias_of_row), dy = at.load(incoming);
                               at.store(out, fma(normalised, slope, dy * at.parameter(w) - mean_gradient) * rstd);
                               return Sums<2>{dy * normalised, dy};
                             };
        if (dweight || dbias) {
          tile.map_and_sum(columns, gradients, pivot, rstd, bias_of_row, mean_gradient, slope);
        } else {
          tile.map(gradients, pivot, rstd, bias_of_row, mean_gradient, slope);
        }
        if (has_addends) {
          pass_to_addends(tile, tile.by_rows(out), dsum, dropout, dx, dresidual);
        } else {
          tile.write(dx, out);
        }
      }
      dweights[share] = tile.finish(columns[0]);
      dbiases[share] = tile.finish(columns[1]);
    });
  });
  write_total(dweights, dweight);
  write_total(dbiases, dbias);
}

FUSEWIRE_KERNEL(norm_forward);
FUSEWIRE_KERNEL(norm_backward);

}  // namespace
}  // namespace fusewire
