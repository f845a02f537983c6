#pragma once

// pybind11 with the casters for tensors and containers. Every file must see the same casters.
#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>

namespace assay::bench {

namespace py = pybind11;

inline py::module_ import(const char* name) { return py::module_::import(name); }

inline std::string text_of(const py::handle& object) {
  return py::bytes(py::str(object).attr("encode")("utf-8", "backslashreplace"));
}

// "ValueError: its message"
inline std::string describe(const py::error_already_set& error) {
  return text_of(error.type().attr("__name__")) + ": " + text_of(error.value());
}

// Whether it is the user's input that is at fault.
inline bool is_input_error(const py::error_already_set& error) {
  return error.matches(import("assay_reference").attr("InputError"));
}

}  // namespace assay::bench
