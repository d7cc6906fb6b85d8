// The saved-tensor hooks of ../../../recompute/scope.py, for the many tensors that it would merely hold.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include "signature.h"

namespace gems::saves {

inline bool has_key(const py::object& dict, size_t key) {
  return PyDict_Size(dict.ptr()) && PyDict_Contains(dict.ptr(), py::int_(key).ptr());
}

inline bool is_of_interest(py::handle scope, const at::Tensor& tensor) {
  if (!is_plain(tensor.key_set())) return true;
  const c10::Storage& storage = tensor.storage();
  return has_key(GEMS_FIELD(scope, recipes), reinterpret_cast<uintptr_t>(storage.unsafeGetStorageImpl())) ||
         has_key(GEMS_FIELD(scope, cast_sizes), storage.nbytes() / tensor.itemsize());
}

inline py::object pack(py::handle scope, py::handle saved) {
  if (!THPVariable_CheckExact(saved.ptr()) || is_of_interest(scope, THPVariable_Unpack(saved.ptr()))) {
    return GEMS_FIELD(scope, pack)(saved);
  }
  const at::Tensor& tensor = THPVariable_Unpack(saved.ptr());
  // Only a tensor that needs a gradient can be the output of the op that saves it.
  if (!tensor.requires_grad()) return py::make_tuple(saved, tensor._version());
  return py::make_tuple(tensor.tensor_data(), tensor._version());
}

inline py::object unpack(py::handle scope, py::handle packed) {
  if (PyTuple_CheckExact(packed.ptr())) {
    const py::handle tensor = PyTuple_GET_ITEM(packed.ptr(), 0), version = PyTuple_GET_ITEM(packed.ptr(), 1);
    if (THPVariable_Unpack(tensor.ptr())._version() == version.cast<int64_t>())
      return py::reinterpret_borrow<py::object>(tensor);
  }
  return GEMS_FIELD(scope, unpack)(packed);
}

// Follows a tensor's version without owning the tensor.
struct VersionCounter {
  c10::VariableVersion counter;
};

}  // namespace gems::saves
