#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "assay/python/lookup.h"

// What the walks over a tree of nn.Modules have in common.
namespace assay::python {

// One level of a recursive walk. Raises RecursionError before the stack can overflow.
class Descent {
 public:
  explicit Descent(const char* operation) {
    if (depth_ >= kDeepest || Py_EnterRecursiveCall("") != 0) {
      raise(PyExc_RecursionError,
            c10::str(operation, ": needs a module tree with no cycle that fits the recursion limit",
                     ", got one more than ", depth_, " levels deep"));
    }
    ++depth_;
  }
  Descent(const Descent&) = delete;
  Descent& operator=(const Descent&) = delete;
  ~Descent() {
    --depth_;
    Py_LeaveRecursiveCall();
  }

 private:
  // sys.setrecursionlimit can allow more than the stack holds.
  static constexpr int kDeepest = 2000;
  static inline thread_local int depth_ = 0;
};

// Imports nothing: a class that was never imported has no instances.
inline bool is_instance_of(const py::handle& value, const char* package, const char* name) {
  const py::object type = loaded_class(package, name);
  return type && py::isinstance(value, type);
}

// Whether the module's class, or the module itself, replaces this method of nn.Module.
inline bool overrides(const py::handle& module, const char* method) {
  const py::object usual = import("torch.nn").attr("Module").attr(method);
  return !py::getattr(module.attr(method), "__func__", py::none()).is(usual);
}

// The names and values in `_modules`, `_parameters` or `_buffers`, without those that are None.
inline std::vector<std::pair<py::object, py::object>> members(const py::handle& module,
                                                              const char* kind) {
  std::vector<std::pair<py::object, py::object>> found;
  for (const py::handle item : module.attr(kind).attr("items")()) {
    auto member = item.cast<std::pair<py::object, py::object>>();
    if (!member.second.is_none()) found.push_back(std::move(member));
  }
  return found;
}

// None if there is no such child.
inline py::object child_of(const py::handle& module, const py::object& name) {
  const py::object children = module.attr("_modules");
  return children.contains(name) ? py::object(children[name]) : py::none();
}

// The parameters registered on the module itself. Ask for a parent's before its children's.
inline std::vector<std::pair<py::object, py::object>> own_parameters(const py::handle& module) {
  // PEFT's MultiheadAttention registers its base layer's weights again when it is listed.
  if (overrides(module, "named_modules")) import("builtins").attr("list")(module.attr("modules")());
  return members(module, "_parameters");
}

// Whether `parameters()` may give something other than what is registered in the tree.
inline bool chooses_its_parameters(const py::handle& module) {
  return overrides(module, "parameters") || overrides(module, "named_parameters");
}

// Which kinds of parameter each subtree holds. It visits a module once, however often it is asked.
class Census {
 public:
  struct Kinds {
    bool trainable = false, frozen = false;

    void add(const py::handle& parameter) {
      (truthy(parameter.attr("requires_grad")) ? trainable : frozen) = true;
    }
  };

  explicit Census(const char* operation) : operation_(operation) {}

  Kinds of(const py::object& module) {
    if (!chooses_its_parameters(module)) return registered(module);
    Kinds kinds;
    for (const py::handle parameter : module.attr("parameters")()) kinds.add(parameter);
    return kinds;
  }

 private:
  Kinds registered(const py::object& module) {
    if (const auto found = seen_.find(module.ptr()); found != seen_.end()) {
      return found->second.second;
    }
    const Descent descent(operation_);
    Kinds kinds;
    for (const auto& [name, parameter] : own_parameters(module)) kinds.add(parameter);
    for (const auto& [name, child] : members(module, "_modules")) {
      const Kinds below = registered(child);
      kinds.trainable |= below.trainable;
      kinds.frozen |= below.frozen;
    }
    seen_[module.ptr()] = {module, kinds};
    return kinds;
  }

  const char* operation_;
  // Holding each module keeps its address from being reused.
  std::unordered_map<PyObject*, std::pair<py::object, Kinds>> seen_;
};

}  // namespace assay::python
