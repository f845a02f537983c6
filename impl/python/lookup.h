#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "assay/python/bindings.h"

// Quick look-ups, for code that visits every module of a model.
namespace assay::python {

template <size_t kSize>
struct Spelling {
  // NOLINTNEXTLINE(google-explicit-constructor): a literal's text arrives this way.
  consteval Spelling(const char (&text)[kSize]) { std::copy_n(text, kSize, letters.begin()); }
  std::array<char, kSize> letters{};
};

// An interned string. With a C string, `attr` would make and hash a new one at each call, and miss
// Python's cache of methods.
template <Spelling kName>
py::handle operator""_name() {
  static const py::handle name = PyUnicode_InternFromString(kName.letters.data());
  return name;
}

// Null if the module was never imported.
inline py::handle loaded_module(const char* name) {
  return PyDict_GetItemString(PyImport_GetModuleDict(), name);
}

// Null if its module was never imported, in which case nothing is of that class.
inline py::object loaded_class(const char* module, const char* name) {
  const py::handle loaded = loaded_module(module);
  return loaded && py::hasattr(loaded, name) ? py::object(loaded.attr(name)) : py::object();
}

// Several times faster than isinstance, which asks abstract classes. `type` may be null.
inline bool is_a(const py::handle& object, const py::handle& type) {
  return type && PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

// Whether a part of a dotted name was put there by torch.compile or activation checkpointing.
inline bool is_wrapper_name(std::string_view part) {
  return part == "_orig_mod" || part == "_checkpoint_wrapped_module";
}

inline bool is_dtensor(const py::handle& value) {
  return !THPVariable_CheckExact(value.ptr()) &&
         is_a(value, loaded_class("torch.distributed.tensor", "DTensor"));
}

}  // namespace assay::python
