// The saved-tensor hooks of ../../recompute/scope.py, for the many tensors that it would merely hold.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include "signature.h"

namespace gems::saves {

inline bool is_of_interest(py::handle scope, const at::Tensor& tensor) {
  if (!is_plain(tensor.key_set())) return true;
  const c10::Storage& storage = tensor.storage();
  return GEMS_FIELD(scope, recipes)
             .cast<py::dict>()
             .contains(reinterpret_cast<uintptr_t>(storage.unsafeGetStorageImpl())) ||
         GEMS_FIELD(scope, cast_sizes).cast<py::dict>().contains(storage.nbytes() / tensor.itemsize());
}

inline py::object pack(py::handle scope, py::handle saved) {
  if (THPVariable_CheckExact(saved.ptr())) {
    const at::Tensor& tensor = THPVariable_Unpack(saved.ptr());
    if (!is_of_interest(scope, tensor)) return py::make_tuple(tensor.tensor_data(), tensor._version());
  }
  return GEMS_FIELD(scope, pack)(saved);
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
