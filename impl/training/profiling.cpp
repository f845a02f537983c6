// Timing a part of a training step, for the experiment trackers that a Trainer reports to.
#include <algorithm>
#include <array>
#include <utility>

#include "assay/python/define.h"
#include "assay/training/bindings.h"

namespace assay::python {
namespace {

struct Tracker {
  const char* name;
  bool warned = false;
};

std::array<Tracker, 2> trackers{{{"wandb"}, {"swanlab"}}};

// Where swanlab has `has_run`, its `get_run` raises without a run. Before, it gave None.
bool has_run(const py::object& package) {
  if (py::hasattr(package, "has_run")) return truthy(package.attr("has_run")());
  if (py::hasattr(package, "get_run")) return !package.attr("get_run")().is_none();
  return !package.attr("run").is_none();
}

bool reports_to(const py::object& trainer, const Tracker& tracker) {
  const py::object report_to = trainer.attr("args").attr("report_to");
  const int found = PySequence_Contains(report_to.ptr(), py::str(tracker.name).ptr());
  if (found < 0) throw py::error_already_set();
  return found != 0;
}

// The tracker's package, or None after a warning: a missing logger should not end a training run.
py::object load(Tracker& tracker) {
  try {
    py::object package = import(tracker.name);
    // Without the package, its folder of logs in the working directory imports as an empty one.
    if (py::hasattr(package, "log")) return package;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_ImportError)) throw;
  }
  if (!std::exchange(tracker.warned, true) &&
      PyErr_WarnFormat(PyExc_UserWarning, 1,
                       "patch_profiling_context: report_to names %s, which cannot be imported, so "
                       "no timings are logged to it",
                       tracker.name) != 0) {
    throw py::error_already_set();
  }
  return py::none();
}

// A GPU runs behind the host, so a time that may be logged waits for it. Only for the current
// stream: another may hold a receive whose sender is waiting for this rank.
void wait_for_device(const py::object& trainer) {
  const py::object accelerator = py::getattr(trainer, "accelerator", py::none());
  const py::object device = py::getattr(accelerator, "device", py::none());
  const auto wanted = [&](const Tracker& tracker) { return reports_to(trainer, tracker); };
  if (!py::hasattr(device, "type") || !std::ranges::any_of(trackers, wanted)) return;
  const py::module_ devices = import("torch.accelerator");
  const py::object with_streams = devices.attr("current_accelerator")();
  if (!with_streams.is_none() && with_streams.attr("type").equal(device.attr("type")) &&
      truthy(accelerator.attr("is_main_process"))) {
    devices.attr("current_stream")(device).attr("synchronize")();
  }
}

py::object now(const py::object& trainer) {
  wait_for_device(trainer);
  return import("time").attr("perf_counter")();
}

void log_time_since(const py::object& start, const py::object& trainer, const py::object& name) {
  const py::object seconds = now(trainer) - start;
  for (Tracker& tracker : trackers) {
    if (!reports_to(trainer, tracker)) continue;
    const py::object package = load(tracker);
    if (package.is_none() || !has_run(package)) continue;
    if (!truthy(trainer.attr("accelerator").attr("is_main_process"))) continue;
    const py::object owner = trainer.attr("__class__").attr("__name__");
    py::dict metrics;
    metrics[py::str("profiling/Time taken: {}.{}").format(owner, name)] = seconds;
    package.attr("log")(metrics);
  }
}

Scope patch_profiling_context(const py::object& trainer, const py::object& name) {
  return Scope([trainer, name]() -> Scope::Entered {
    return {[trainer, name, start = now(trainer)](bool raised) {
      if (!raised) log_time_since(start, trainer, name);
    }};
  });
}

py::object call_profiled(const py::object& profiled, const py::args& args,
                         const py::kwargs& kwargs) {
  const py::object function = profiled.attr("__wrapped__"), name = function.attr("__name__");
  py::tuple positional = args;
  if (args.empty()) {
    if (!kwargs.contains("self")) {
      raise(PyExc_TypeError, py::str("{}: needs the trainer as `self`, got none").format(name));
    }
    positional = py::make_tuple(kwargs.attr("pop")("self"));
  }
  const py::object start = now(positional[0]);
  py::object result = function(*positional, **kwargs);
  log_time_since(start, positional[0], name);
  return result;
}

// A C++ closure would hide the function from the garbage collector, and has no attributes to set.
py::object define_profiled(py::module_& module) {
  py::object type = define_class(module, "_Profiled",
                                 "_Profiled()\n--\n\nA method that logs how long each call takes.");
  // Its first parameter has no name, which leaves the keyword `self` for the trainer.
  type.attr("__call__") = as_method(py::cpp_function(&call_profiled), "__call__");
  define_method(
      type, "__get__",
      [](const py::object& self, const py::object& instance, const py::object&) -> py::object {
        return instance.is_none() ? self : import("types").attr("MethodType")(self, instance);
      },
      "instance"_a, "owner"_a = py::none());
  // Like a function, it is pickled by name, and its copy is itself.
  define_method(type, "__reduce__",
                [](const py::object& self) -> py::object { return self.attr("__qualname__"); });
  define_method(type, "__repr__", [](const py::object& self) {
    return py::str("<profiled {!r}>").format(self.attr("__wrapped__"));
  });
  return type;
}

}  // namespace

void bind_profiling(py::module_& module) {
  define_context_manager(module, "patch_profiling_context", &patch_profiling_context, "trainer"_a,
                         "name"_a,
                         "patch_profiling_context(trainer, name)\n--\n\n"
                         "Log the block's seconds to wandb and swanlab, where the trainer reports\n"
                         "to them. A block that raises logs nothing.");
  module.def(
      "patch_profiling_decorator",
      [profiled = define_profiled(module)](const py::object& func) {
        return import("functools").attr("update_wrapper")(profiled(), func);
      },
      "func"_a,
      "patch_profiling_decorator(func)\n--\n\n"
      "Time each call of a trainer's method as `patch_profiling_context` does, under its name.");
}

}  // namespace assay::python
