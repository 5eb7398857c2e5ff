#include "binding.h"

#include <nanobind/ndarray.h>

#include <vector>

#include "threads.h"

namespace nb = nanobind;

namespace fusewire {
namespace {

// The table of DLPack's C exchange API, in major version 1, as far as it is used here.
struct Exchange {
  std::uint32_t major_version, minor_version;
  void *older_table, *allocate, *export_owned, *import_owned;
  int (*export_borrowed)(void* tensor, nb::dlpack::dltensor* described);
};

struct DlpackType {
  std::uint8_t code, bits;
  Type type;
};
constexpr DlpackType kTypes[] = {{2, 32, Type::float32}, {4, 16, Type::bfloat16}, {2, 16, Type::float16},
                                 {10, 8, Type::float8},  {0, 8, Type::int8},      {0, 32, Type::int32},
                                 {0, 64, Type::int64}};
// No view starts this many bytes into its memory.
constexpr std::uintptr_t kBeyondAnyOffset = std::uintptr_t(1) << 40;

// These live as long as the process.
const Exchange* exchange;
nb::handle tensor_class, get_num_threads;

std::vector<Definition>& definitions() {
  static std::vector<Definition> all;
  return all;
}

void look_up_torch() {
  nb::module_ torch = nb::module_::import_("torch");
  tensor_class = nb::getattr(torch, "Tensor").release();
  get_num_threads = nb::getattr(torch, "get_num_threads").release();
  nb::object capsule = nb::getattr(tensor_class, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    exchange = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  if (!exchange || exchange->major_version != 1 || !exchange->export_borrowed) {
    throw nb::import_error("this torch does not offer version 1 of DLPack's C exchange API");
  }
}

// A view of freed memory still adds its offset to the null pointer.
bool is_freed(nb::handle tensor, std::uintptr_t address, Index item_size) {
  return address < kBeyondAnyOffset && address == nb::cast<std::uintptr_t>(tensor.attr("storage_offset")()) * item_size;
}

}  // namespace

bool read_tensor(nb::handle tensor, Array& array, Layout& layout) noexcept {
  array = {};
  if (tensor.is_none()) return true;
  nb::dlpack::dltensor found;
  if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_class.ptr()))) return false;
  if (exchange->export_borrowed(tensor.ptr(), &found) != 0) {
    PyErr_Clear();
    return false;
  }
  for (const DlpackType& known : kTypes) {
    if (found.dtype.code == known.code && found.dtype.bits == known.bits) array.type = known.type;
  }
  layout = {found.ndim, found.ndim ? found.shape[found.ndim - 1] : 1, true};
  array.size = 1;
  for (int axis = found.ndim - 1; axis >= 0; --axis) {
    layout.is_contiguous &= found.shape[axis] == 1 || found.strides[axis] == array.size;
    array.size *= found.shape[axis];
  }
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(found.data) + found.byte_offset;
  try {
    if (found.device.device_type == nb::device::cpu::value && !is_freed(tensor, address, array.item_size())) {
      array.data = reinterpret_cast<void*>(address);
    }
  } catch (const std::exception&) {
    return false;
  }
  return bool(array);
}

AskTorchForThreads::AskTorchForThreads() { allowed_threads = nb::cast<int>(get_num_threads()); }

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
