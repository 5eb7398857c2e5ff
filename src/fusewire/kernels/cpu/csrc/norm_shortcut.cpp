// The tensor checks of `ops/norm_shortcut.py`, which take Python several microseconds.

#include "binding.h"

namespace fusewire {
namespace {

// Whether these are contiguous CPU tensors of one floating dtype: rows of `width`, a weight, and a bias or None.
bool is_plain_norm(nanobind::handle x, nanobind::handle weight, nanobind::handle bias, nanobind::handle width) {
  Array rows, parameter;
  Layout layout;
  Index wanted;
  if (!nanobind::try_cast(width, wanted, false)) return false;
  auto fits = [&](nanobind::handle tensor, Array& array) {
    return read_tensor(tensor, array, layout) && array.data && array.size && layout.is_contiguous &&
           layout.dimensions && layout.last_size == wanted;
  };
  auto fits_rows = [&](nanobind::handle tensor) {
    return fits(tensor, parameter) && layout.dimensions == 1 && parameter.type == rows.type;
  };
  return fits(x, rows) && (rows.type == Type::float32 || rows.type == Type::bfloat16 || rows.type == Type::float16) &&
         fits_rows(weight) && (bias.is_none() || fits_rows(bias));
}

[[maybe_unused]] const bool defined = add_definition([](nanobind::module_& module) {
  const auto any = nanobind::arg().none();
  module.def("is_plain_norm", is_plain_norm, any, any, any, any);
});

}  // namespace
}  // namespace fusewire
