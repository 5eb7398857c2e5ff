#include "binding.h"

#include <vector>

#include "threads.h"

namespace nb = nanobind;

namespace fusewire {
namespace {

// In the order of Type, after `absent`.
constexpr const char* kDtypeNames[] = {"float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "int32", "int64"};

// These live as long as the process.
struct {
  nb::handle dtypes[std::size(kDtypeNames)], get_num_threads, data_ptr, storage_offset, numel, dtype, is_cpu;
} python;

std::vector<Definition>& definitions() {
  static std::vector<Definition> all;
  return all;
}

void look_up_torch() {
  nb::module_ torch = nb::module_::import_("torch");
  auto kept = [](nb::handle owner, const char* name) { return nb::getattr(owner, name).release(); };
  for (std::size_t i = 0; i < std::size(kDtypeNames); ++i) python.dtypes[i] = kept(torch, kDtypeNames[i]);
  python.get_num_threads = kept(torch, "get_num_threads");
  python.data_ptr = kept(torch.attr("Tensor"), "data_ptr");
  python.storage_offset = kept(torch.attr("Tensor"), "storage_offset");
  python.numel = kept(torch.attr("Tensor"), "numel");
  python.dtype = PyUnicode_InternFromString("dtype");
  python.is_cpu = PyUnicode_InternFromString("is_cpu");
}

}  // namespace

bool read_tensor(nb::handle tensor, Array& array) noexcept {
  array = {};
  if (tensor.is_none()) return true;
  try {
    nb::object dtype = tensor.attr(python.dtype);
    for (std::size_t i = 0; i < std::size(kDtypeNames); ++i) {
      if (dtype.is(python.dtypes[i])) array.type = Type(i + 1);
    }
    array.size = nb::cast<Index>(python.numel(tensor));
    if (nb::cast<bool>(tensor.attr(python.is_cpu))) {
      const auto address = nb::cast<std::uintptr_t>(python.data_ptr(tensor));
      // A view of freed memory still adds its offset to the null pointer.
      const bool is_freed = address == nb::cast<std::uintptr_t>(python.storage_offset(tensor)) * array.item_size();
      array.data = is_freed ? nullptr : reinterpret_cast<void*>(address);
    }
    return bool(array);
  } catch (const std::exception&) {
    return false;
  }
}

AskTorchForThreads::AskTorchForThreads() { allowed_threads = nb::cast<int>(python.get_num_threads()); }

bool add_definition(Definition definition) {
  definitions().push_back(definition);
  return true;
}

}  // namespace fusewire

// The extra level expands the name that the build gives.
#define FUSEWIRE_MODULE(name, variable) NB_MODULE(name, variable)

FUSEWIRE_MODULE(FUSEWIRE_MODULE_NAME, module) {
  fusewire::look_up_torch();
  for (fusewire::Definition definition : fusewire::definitions()) definition(module);
}
