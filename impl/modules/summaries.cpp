// What a model's parameters amount to: which of them train, and how many there are.
#include <algorithm>

#include "assay/modules/bindings.h"
#include "assay/modules/tree.h"

namespace assay::python {
namespace {

py::object class_name(const py::object& module) {
  return module.attr("__class__").attr("__name__");
}

bool all_frozen(const py::object& modules) {
  for (const py::handle module : modules) {
    for (const py::handle parameter : module.attr("parameters")()) {
      if (truthy(parameter.attr("requires_grad"))) return false;
    }
  }
  return true;
}

py::dict describe_children(const py::object& module, Census& census) {
  const Descent descent("get_training_param_info");
  py::dict states;
  for (const py::handle item : module.attr("named_children")()) {
    const auto [name, child] = item.cast<std::pair<py::object, py::object>>();
    const Census::Kinds kinds = census.of(child);
    const py::str key = py::str("{}({})").format(name, class_name(child));
    if (kinds.trainable && kinds.frozen) {
      states[key] = describe_children(child, census);
    } else {
      states[key] = kinds.frozen ? "false" : "true";
    }
  }
  return states;
}

py::dict get_training_param_info(const py::object& model) {
  Census census("get_training_param_info");
  return describe_children(model, census);
}

py::str in_millions(const py::object& count) {
  const py::object millions = count / py::float_(1e6);
  return py::str(truthy(millions.attr("is_integer")()) ? "{:.0f}M" : "{:.2f}M").format(millions);
}

// Counts every subtree in one pass. Each use of a parameter adds its size, and each repeat takes
// that off again at the lowest module that also holds the use before it.
class CountTree {
 public:
  void add(const py::object& module, const py::object& name, const py::dict& siblings) {
    const Descent descent("get_param_count_tree");
    path_.push_back({++visits_, py::int_(0)});
    for (const auto& [key, parameter] : own_parameters(module)) count(parameter);
    const py::dict children;
    for (const py::handle item : module.attr("named_children")()) {
      const auto [child_name, child] = item.cast<std::pair<py::object, py::object>>();
      add(child, child_name, children);
    }
    py::object total = path_.back().total;
    path_.pop_back();
    if (!path_.empty()) path_.back().total += total;

    if (chooses_its_parameters(module)) {
      total = py::int_(0);
      for (const py::handle chosen : module.attr("parameters")()) total += chosen.attr("numel")();
    }
    siblings[py::str("{} ({}, {})").format(name, class_name(module), in_millions(total))] =
        children;
  }

 private:
  struct Level {
    std::size_t visit;
    py::object total;
  };
  struct Use {
    py::object parameter;  // Keeps its address from being reused.
    std::size_t visit = 0;
  };

  void count(const py::object& parameter) {
    const py::object size = parameter.attr("numel")();
    path_.back().total += size;
    Use& last = uses_[parameter.ptr()];
    if (last.parameter) {
      std::prev(std::ranges::upper_bound(path_, last.visit, {}, &Level::visit))->total -= size;
    }
    last = {parameter, path_.back().visit};
  }

  std::size_t visits_ = 0;
  std::vector<Level> path_;  // From the root to the module being visited.
  std::unordered_map<PyObject*, Use> uses_;
};

py::dict get_param_count_tree(const py::object& model) {
  py::dict tree;
  CountTree().add(model, py::str("model"), tree);
  return tree;
}

}  // namespace

void bind_summaries(py::module_& module) {
  module.def("all_frozen", &all_frozen, "modules"_a,
             "all_frozen(modules)\n--\n\nWhether no parameter of these modules needs a gradient.");
  module.def("get_training_param_info", &get_training_param_info, "model"_a,
             "get_training_param_info(model)\n--\n\n"
             "For each child, 'true' if none of its parameters is frozen, 'false' if all are,\n"
             "and otherwise the same dictionary for its own children.");
  module.def("get_param_count_tree", &get_param_count_tree, "model"_a,
             "get_param_count_tree(model)\n--\n\n"
             "Nested dictionaries with a key such as 'head (Linear, 1.50M)' for each module.\n"
             "A tied parameter counts once in each module that holds it.");
}

}  // namespace assay::python
