// Context managers that switch a module's gradient flags or its training mode.
#include <tuple>
#include <unordered_set>

#include "assay/modules/bindings.h"
#include "assay/modules/tree.h"
#include "assay/python/define.h"

namespace assay::python {
namespace {

// Pairs of a parameter and its flag, or of a module and its mode.
using States = std::vector<std::pair<py::object, py::object>>;

// A manager stacks one entry for each open `with` block. The stack is a Python list, which the
// garbage collector can see, and exists only while a block is open.
constexpr const char* kEntries = "_entries";

void push_entry(const py::object& self, const py::object& prev, const States& states,
                const py::dict& by_name = {}) {
  if (!py::hasattr(self, kEntries)) self.attr(kEntries) = py::list();
  self.attr(kEntries).attr("append")(py::make_tuple(prev, states, by_name));
  self.attr("prev") = prev;
}

// A block's `prev`, its states, and for parameters their flags by name.
using Entry = std::tuple<py::object, States, py::dict>;

// The innermost block's. Outside any block there are no states.
Entry pop_entry(const py::object& self) {
  if (!py::hasattr(self, kEntries)) return {self.attr("prev"), States(), py::dict()};
  const py::list entries = self.attr(kEntries);
  auto entry = entries.attr("pop")().cast<Entry>();
  if (entries.empty()) {
    py::delattr(self, kEntries);
  } else {
    self.attr("prev") = py::tuple(entries[entries.size() - 1])[0];
  }
  return entry;
}

States read_states(const py::object& owners, const char* attribute) {
  States states;
  for (const py::handle owner : owners) {
    states.emplace_back(py::reinterpret_borrow<py::object>(owner), owner.attr(attribute));
  }
  return states;
}

void set_flag(const py::object& parameter, const py::object& flag) {
  if (flag.is(py::object(parameter.attr("requires_grad")))) return;
  if (flag.ptr() == Py_True) {
    const py::object dtype = parameter.attr("dtype");
    if (!truthy(dtype.attr("is_floating_point")) && !truthy(dtype.attr("is_complex"))) return;
  }
  parameter.attr("requires_grad") = flag;
}

void restore_flags(const States& states) {
  for (const auto& [parameter, flag] : states) set_flag(parameter, flag);
}

// Pairs of a name and a parameter. Where an object does not name its own, positions serve.
std::vector<std::pair<py::object, py::object>> named_parameters(const py::object& module) {
  const py::list named(py::hasattr(module, "named_parameters")
                           ? module.attr("named_parameters")()
                           : import("builtins").attr("enumerate")(module.attr("parameters")()));
  return named.cast<std::vector<std::pair<py::object, py::object>>>();
}

void enter_requires_grad(const py::object& self) {
  const py::object root = self.attr("module"), wanted = self.attr("requires_grad");
  const States before = read_states(root.attr("parameters")(), "requires_grad");
  const py::dict by_name;
  for (const auto& [name, parameter] : named_parameters(root)) {
    by_name[name] = parameter.attr("requires_grad");
  }
  py::list prev;
  try {
    for (const auto& [parameter, flag] : before) {
      prev.append(flag);
      set_flag(parameter, wanted);
    }
    push_entry(self, prev, before, by_name);
  } catch (...) {
    restore_flags(before);
    throw;
  }
}

void exit_requires_grad(const py::object& self, const py::object&, const py::object&,
                        const py::object&) {
  const auto [prev, before, by_name] = pop_entry(self);
  restore_flags(before);
  // FSDP2's forward pass, among others, puts new objects in the parameters' places.
  std::unordered_set<PyObject*> restored;
  for (const auto& [parameter, flag] : before) restored.insert(parameter.ptr());
  for (const auto& [name, parameter] : named_parameters(self.attr("module"))) {
    if (!restored.contains(parameter.ptr()) && by_name.contains(name)) {
      set_flag(parameter, by_name[name]);
    }
  }
}

bool is_in_mode(const py::object& module, const py::object& mode) {
  return truthy(module.attr("training")) == truthy(mode);
}

void restore_modes(const States& states) {
  for (const auto& [module, mode] : states) {
    if (!is_in_mode(module, mode)) module.attr("training") = mode;
  }
}

void enter_eval(const py::object& self) {
  const py::object root = self.attr("module"), prev = root.attr("training");
  const States before = py::hasattr(root, "modules")
                            ? read_states(root.attr("modules")(), "training")
                            : States{{root, prev}};
  try {
    root.attr("train")(false);
    push_entry(self, prev, before);
  } catch (...) {
    restore_modes(before);
    throw;
  }
}

void exit_eval(const py::object& self, const py::object&, const py::object&, const py::object&) {
  const auto [prev, before, by_name] = pop_entry(self);
  try {
    self.attr("module").attr("train")(prev);
    // An override may do more than set the mode, such as clear DoRA's cache. The usual `train`
    // is not called, since it would walk each subtree again.
    for (const auto& [module, mode] : before) {
      if (!is_in_mode(module, mode) && overrides(module, "train")) module.attr("train")(mode);
    }
  } catch (...) {
    restore_modes(before);
    throw;
  }
  restore_modes(before);
}

template <typename Enter, typename Exit>
void define_block(const py::object& type, Enter enter, Exit exit) {
  define_method(type, "__enter__", enter, "__enter__(self)\n--\n\n");
  define_method(type, "__exit__", exit, "exc_type"_a, "exc_value"_a, "traceback"_a,
                "__exit__(self, exc_type, exc_value, traceback)\n--\n\n");
}

}  // namespace

void bind_modes(py::module_& module) {
  const py::object flags = define_class(
      module, "module_requires_grad",
      "module_requires_grad(module, requires_grad=True)\n--\n\n"
      "Inside it, each parameter that can have a gradient has this flag. It can be nested.");
  define_method(
      flags, "__init__",
      [](const py::object& self, const py::object& root, const py::object& requires_grad) {
        self.attr("module") = root;
        self.attr("requires_grad") = requires_grad;
        self.attr("prev") = py::list();
      },
      "module"_a, "requires_grad"_a = true, "__init__(self, module, requires_grad=True)\n--\n\n");
  define_block(flags, &enter_requires_grad, &exit_requires_grad);

  const py::object modes = define_class(
      module, "module_eval",
      "module_eval(module)\n--\n\n"
      "Inside it, the module is in eval mode. Afterwards each submodule has its own mode back.");
  define_method(
      modes, "__init__",
      [](const py::object& self, const py::object& root) {
        self.attr("module") = root;
        self.attr("prev") = py::none();
      },
      "module"_a, "__init__(self, module)\n--\n\n");
  define_block(modes, &enter_eval, &exit_eval);
}

}  // namespace assay::python
