#pragma once

#include <string>
#include <utility>

#include "assay/python/bindings.h"

namespace assay::python {

// Logs to the "torch_assay.loading" logger, on rank 0 only. `level` is "info" or "warning".
void log_loading(const char* level, const std::string& message);

// Paths need not be UTF-8, and Python's text must be. These escape whatever is not.
py::str printable(const std::string& bytes);
std::string printable(const py::handle& value);

// Raises ImportError for a transformers whose loading differs from what this library follows.
void require_recent_transformers();

// The module that owns a dotted name, and the name's last part.
std::pair<py::object, py::str> find_submodule(const py::object& module, const py::object& name);

void reset_hf_initialized_flag(const py::object& module);

void bind_meta_states(py::module_& module);
void bind_model_loader(py::module_& module);
void bind_weight_loader(py::module_& module);

}  // namespace assay::python
