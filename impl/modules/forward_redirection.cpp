// Running any method of a module inside its wrapper's forward pass.
#include "assay/modules/bindings.h"
#include "assay/python/define.h"

namespace assay::python {
namespace {

bool has_own_forward(const py::object& module) {
  return py::getattr(module, "__dict__", py::dict()).contains("forward");
}

// `saved` holds the module's `forward` and whether that was its own, until the first call.
void unpatch(const py::object& module, const py::list& saved) {
  if (saved.empty()) return;
  const auto [forward, own] = saved.attr("pop")().cast<std::pair<py::object, bool>>();
  // A bound method left on the instance would tie the module's replicas to this one.
  if (!own && has_own_forward(module)) {
    py::delattr(module, "forward");
  } else {
    module.attr("forward") = forward;
  }
}

// Stands in for `forward`. The method may call the real one, so that comes back first.
py::object run_method(const py::object& self, const py::object& wrapper, const py::object& module,
                      const py::object& method, const py::list& saved, const py::args& args,
                      const py::kwargs& kwargs) {
  unpatch(module, saved);
  py::object result = method(*args, **kwargs);
  self.attr("on_after_inner_forward")(wrapper, module);
  return result;
}

}  // namespace

void bind_forward_redirection(py::module_& module) {
  const py::object type = define_class(
      module, "_ForwardRedirection",
      "_ForwardRedirection()\n--\n\n"
      "Calls a module's method through its wrapper, so that DDP's or FSDP's hooks run around it.");
  const py::cpp_function stand_in(
      &run_method, py::name("forward"),
      "forward(self, wrapper, module, method, saved, /, *args, **kwargs)\n--\n\n");
  const auto redirect = [stand_in](const py::object& self, const py::object& wrapper,
                                   const py::object& inner, const py::object& method,
                                   const py::args& args, const py::kwargs& kwargs) {
    py::list saved;
    saved.append(py::make_tuple(inner.attr("forward"), has_own_forward(inner)));
    // Unlike a C++ closure, a partial shows the garbage collector what it holds.
    inner.attr("forward") =
        import("functools").attr("partial")(stand_in, self, wrapper, inner, method, saved);
    py::object result;
    try {
      result = wrapper(*args, **kwargs);
    } catch (...) {
      unpatch(inner, saved);
      throw;
    }
    unpatch(inner, saved);
    self.attr("on_after_outer_forward")(wrapper, inner);
    return result;
  };
  define_method(type, "__call__", redirect, "wrapper_module"_a, "original_module"_a, "method"_a,
                "__call__(self, wrapper_module, original_module, method, *args, **kwargs)\n--\n\n"
                "Call the wrapper, with `method` in place of the module's `forward` for one call.");

  const auto nothing = [](const py::object&, const py::object&, const py::object&) {};
  define_method(type, "on_after_inner_forward", nothing, "wrapper_module"_a, "original_module"_a,
                "on_after_inner_forward(self, wrapper_module, original_module)\n--\n\n"
                "For subclasses: runs when the method has returned, inside the wrapper's call.");
  define_method(type, "on_after_outer_forward", nothing, "wrapper_module"_a, "original_module"_a,
                "on_after_outer_forward(self, wrapper_module, original_module)\n--\n\n"
                "For subclasses: runs when the wrapper has returned.");
}

}  // namespace assay::python
