// Offering a kernel to Python. Tensors arrive through DLPack, so nothing links against torch.
#pragma once

#include <nanobind/nanobind.h>

#include "array.h"

namespace fusewire {

struct Layout {
  int dimensions;
  Index last_size;
  bool is_contiguous;
};

// False for anything but None and a strided tensor of a known Type.
bool read_tensor(nanobind::handle tensor, Array& array, Layout& layout) noexcept;

struct AskTorchForThreads {
  AskTorchForThreads();
};

// In this order: asking needs the GIL.
struct WhileRunning {
  AskTorchForThreads threads;
  nanobind::gil_scoped_release released;
};

using Definition = void (*)(nanobind::module_&);
bool add_definition(Definition definition);

template <class Result, class... Arguments>
void define(nanobind::module_& module, const char* name, Result (*kernel)(Arguments...)) {
  module.def(name, kernel, (void(sizeof(Arguments)), nanobind::arg().none())..., nanobind::call_guard<WhileRunning>());
}

}  // namespace fusewire

template <>
struct nanobind::detail::type_caster<fusewire::Array> {
  NB_TYPE_CASTER(fusewire::Array, const_name("Tensor"))

  bool from_python(handle source, std::uint32_t, cleanup_list*) noexcept {
    fusewire::Layout layout;
    return fusewire::read_tensor(source, value, layout);
  }
};

#define FUSEWIRE_KERNEL(name)                         \
  [[maybe_unused]] static const bool name##_defined = \
      fusewire::add_definition([](nanobind::module_& module) { fusewire::define(module, #name, name); })
