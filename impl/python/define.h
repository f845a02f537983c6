#pragma once

#include <functional>

#include "assay/python/bindings.h"

// Classes and context managers whose code is C++, but which are Python's own kinds of object. So
// they subclass, pickle, collect and decorate exactly as the originals do.
namespace assay::python {

// An ordinary Python class. Its docstring starts with the constructor's signature.
py::object define_class(py::module_& module, const char* name, const std::string& doc);

// Names the function, and makes it one that binds `self` when it is read from an instance.
py::object as_method(const py::cpp_function& function, const char* name);

// `function` takes `self` as its first argument, a py::object.
template <typename Function, typename... Extra>
void define_method(const py::object& type, const char* name, const Function& function,
                   const Extra&... extra) {
  type.attr(name) = as_method(py::cpp_function(function, "self"_a, extra...), name);
}

// One use of a `with` block. It is what contextlib.contextmanager drives, in place of a generator.
class Scope {
 public:
  struct Entered {
    std::function<void(bool raised)> exit;
    py::object value = py::none();  // For `as`.
  };

  // If `enter` throws, it must have changed nothing.
  explicit Scope(std::function<Entered()> enter) : enter_(std::move(enter)) {}
  Scope(Scope&& other) noexcept;
  // Like a generator's `finally`, the exit also runs if the scope is dropped while it is open.
  ~Scope();

  static void bind(py::module_& module);

 private:
  void exit(bool raised);

  std::function<Entered()> enter_;
  std::function<void(bool)> exit_;
};

// `function` returns a Scope.
template <typename Function, typename... Extra>
void define_context_manager(py::module_& module, const char* name, const Function& function,
                            const Extra&... extra) {
  py::object manager = import("contextlib")
                           .attr("contextmanager")(py::cpp_function(function, py::name(name),
                                                                    py::scope(module), extra...));
  manager.attr("__qualname__") = name;
  module.attr(name) = manager;
}

}  // namespace assay::python
