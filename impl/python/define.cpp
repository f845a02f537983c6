#include "assay/python/define.h"

#include <utility>

namespace assay::python {

py::object define_class(py::module_& module, const char* name, const std::string& doc) {
  // Pickles name a class by its module, so that must be the public one.
  const py::dict members("__doc__"_a = doc, "__module__"_a = "torch_assay");
  py::object type = import("builtins").attr("type")(name, py::tuple(), members);
  // The class has kept the signature, so help() need not show it twice.
  type.attr("__doc__") = doc.substr(doc.find("\n\n") + 2);
  module.attr(name) = type;
  return type;
}

py::object as_method(const py::cpp_function& function, const char* name) {
  // Only now: pybind11 takes a function made as __init__ for the constructor of a C++ object.
  reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml->ml_name = name;
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
}

Scope::Scope(Scope&& other) noexcept
    : enter_(std::exchange(other.enter_, {})), exit_(std::exchange(other.exit_, {})) {}

Scope::~Scope() {
  const py::error_scope pending;
  try {
    exit(/*raised=*/true);
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("leaving a context manager that was dropped while open");
  } catch (const std::exception& error) {
    PySys_FormatStderr("torch_assay: %s\n", error.what());
  }
}

void Scope::exit(bool raised) {
  enter_ = {};
  if (const auto leave = std::exchange(exit_, {})) leave(raised);
}

void Scope::bind(py::module_& module) {
  py::class_<Scope>(module, "_Scope")
      .def("__next__",
           [](Scope& scope) {
             if (const auto enter = std::exchange(scope.enter_, {})) {
               Entered entered = enter();
               scope.exit_ = std::move(entered.exit);
               return entered.value;
             }
             scope.exit(/*raised=*/false);
             throw py::stop_iteration();
           })
      // Python 3.11 passes the type, the exception and the traceback, and later ones the exception.
      .def("throw",
           [](Scope& scope, const py::args& thrown) {
             const py::object error = thrown[thrown.size() > 1 ? 1 : 0];
             scope.exit(/*raised=*/true);
             PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
             throw py::error_already_set();
           })
      .def("close", [](Scope& scope) { scope.exit(/*raised=*/true); });
}

}  // namespace assay::python
