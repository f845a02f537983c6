#pragma once

// pybind11 with Torch's casters. Every file of the extension must see the same casters.
#include <torch/csrc/utils/pybind.h>

#include <string>

#include "assay/collective/collective.h"

namespace assay::python {

namespace py = pybind11;
using namespace pybind11::literals;

// Host libraries are imported when a utility needs them, never when torch_assay is.
inline py::module_ import(const char* name) { return py::module_::import(name); }

[[noreturn]] inline void raise(PyObject* type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw py::error_already_set();
}

// Python's own `bool(value)`.
inline bool truthy(const py::handle& value) {
  return py::bool_(py::reinterpret_borrow<py::object>(value));
}

// A torch.distributed process group as the core takes it.
Group core_group(const py::handle& group);

// The default process group, or null if there is none.
Group default_group();

// Each family fills a submodule of torch_assay._C. A docstring starts with the signature, as in
// "name(a, b=1)\n--\n\nText", which is where `inspect.signature` finds it.
void bind_grads(py::module_& module);
void bind_sampling(py::module_& module);
void bind_stats(py::module_& module);
void bind_training(py::module_& module);

}  // namespace assay::python
