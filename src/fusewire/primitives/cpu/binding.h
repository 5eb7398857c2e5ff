// Offering a kernel to Python. Tensors arrive through their Python methods, so nothing links against torch.
#pragma once

#include <nanobind/nanobind.h>

#include "array.h"

namespace fusewire {

bool read_tensor(nanobind::handle tensor, Array& array) noexcept;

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
    return fusewire::read_tensor(source, value);
  }
};

#define FUSEWIRE_KERNEL(name)                         \
  [[maybe_unused]] static const bool name##_defined = \
      fusewire::add_definition([](nanobind::module_& module) { fusewire::define(module, #name, name); })
