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

}  // namespace assay::python
