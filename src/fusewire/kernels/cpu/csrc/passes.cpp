// Passes along rows: an activation or its gradients, with their 8-bit forms and column sums.
//
// Results may overwrite inputs, since each vector is read before any is written.

#include "activations.h"
#include "binding.h"
#include "quantize.h"
#include "tiles.h"

namespace fusewire {
namespace {

// A pass that does not care where rows end may cut the work anywhere.
RowShape shape_for(const Array& matrix, Index width, bool by_rows) { return row_shape(matrix, by_rows ? width : 1, 1); }

// The bias once for each row of a tile.
Floats repeated(const Array& bias, const FlatTile& tile) {
  if (!bias) return {};
  Floats values(tile.capacity() * tile.width());
  bias.read(0, tile.width(), values);
  for (Index i = tile.width(); i < tile.capacity() * tile.width(); ++i) values[i] = values[i - tile.width()];
  return values;
}

// What follows sees a result as it is stored, as the reference does.
void deliver(const FlatTile& tile, float* values, Type type, const Array& wide, const QuantizedRows& quantized,
             bool is_summed = false) {
  tile.write(wide, values);
  if (quantized || is_summed) round_as(type, values, tile.size());
  quantized.write(tile.first(), tile.rows(), values);
}

// `act(a + bias) · b`, and the activation's slope.
void activate(const char* kind, Array a, Array bias, Array b, Array value, Array slope, Array value8, Array limits,
              Index width) {
  const RowShape shape = shape_for(a, width, bias || value8);
  bias.expect_if_given("bias", width);
  b.expect_if_given("the gate", a.size);
  value.expect_output("the result", a.size);
  slope.expect_output("the slope", a.size);
  const QuantizedRows quantized(value8, limits, shape.rows, width);

  with_activation(kind, [&](auto function) {
    Shares(shape.rows, shape.width).run([&](int, Range range) {
      FlatTile tile(shape, range);
      const Floats repeated_bias = repeated(bias, tile);
      while (tile.advance()) {
        const float *in = tile.read(a, 0), *gates = b ? tile.read(b, 1) : nullptr, *biases = repeated_bias;
        float *out = tile.destination(value, 0), *slopes = slope ? tile.destination(slope, 2) : nullptr;
        const Upcoming next = tile.upcoming(a);
        each_vector(tile.size(), [=](auto at) FUSEWIRE_INLINE {
          at.prefetch(next);
          const Activated found = function(biases ? at.load(in) + at.load(biases) : at.load(in));
          at.store(out, gates ? found.value * at.load(gates) : found.value);
          if (slopes) at.store(slopes, found.slope);
        });
        tile.write(slope, slopes);
        deliver(tile, out, a.type, value, quantized);
      }
    });
  });
}

// The gradients of `act(a) · b` for a, b and a's bias, and that value itself.
void activate_backward(const char* kind, Array grad, Array a, Array b, Array da, Array db, Array value, Array da8,
                       Array da_limits, Array db8, Array db_limits, Array dbias, Index width) {
  const RowShape shape = shape_for(grad, width, dbias || da8 || db8);
  a.expect_if_given("the activation's input", grad.size);
  b.expect_if_given("the gate", grad.size);
  for (const Array& result : {da, db, value}) result.expect_output("a result", grad.size);
  dbias.expect_if_given("bias", width);
  const QuantizedRows da_rows(da8, da_limits, shape.rows, width), db_rows(db8, db_limits, shape.rows, width);
  const Shares shares(shape.rows, shape.width);
  std::vector<Floats> dbiases(shares.count());

  with_activation(kind, [&](auto function) {
    shares.run([&](int share, Range range) {
      FlatTile tile(shape, range);
      ColumnSums sums(dbias ? tile.capacity() * width : 0);
      while (tile.advance()) {
        const float *incoming = tile.read(grad, 0), *in = a ? tile.read(a, 1) : incoming;
        const float* gates = b ? tile.read(b, 2) : nullptr;
        float *first = tile.destination(da, 0), *second = b ? tile.destination(db, 2) : nullptr;
        float* values = value ? tile.destination(value, 1) : nullptr;
        const Upcoming next_grad = tile.upcoming(grad), next_a = tile.upcoming(a ? a : grad);
        each_vector(tile.size(), [=](auto at) FUSEWIRE_INLINE {
          at.prefetch(next_grad);
          at.prefetch(next_a);
          const Activated found = function(at.load(in));
          const Vec g = at.load(incoming), gate = gates ? at.load(gates) : splat(1);
          at.store(first, g * gate * found.slope);
          if (second) at.store(second, g * found.value);
          if (values) at.store(values, found.value * gate);
        });
        tile.write(value, values);
        deliver(tile, first, grad.type, da, da_rows, bool(dbias));
        if (second) deliver(tile, second, grad.type, db, db_rows);
        if (dbias) sums.add(first, tile.size());
      }
      if (dbias) dbiases[share] = tile.finish(sums);
    });
  });
  write_total(dbiases, dbias);
}

FUSEWIRE_KERNEL(activate);
FUSEWIRE_KERNEL(activate_backward);

}  // namespace
}  // namespace fusewire
