#include "assay/loading/load_hooks.h"

#include <array>
#include <unordered_set>

namespace assay::python {
namespace {

// Their hooks serve wrappers and old key names, and from_pretrained runs none of them.
// `transformers_modules` holds the Hub's custom models.
constexpr std::array kKnownPackages{"torch", "torchvision", "transformers", "transformers_modules",
                                    "peft",  "timm"};

bool is_known(py::object function) {
  // Torch wraps a hook in an object, and a hook is often a partial.
  for (const char* inner : {"hook", "func"}) function = py::getattr(function, inner, function);
  const std::string module = py::str(py::getattr(function, "__module__", py::none()));
  return std::ranges::count(kKnownPackages, module.substr(0, module.find('.'))) > 0;
}

[[noreturn]] void refuse(const ModuleNode& node, const std::string& what) {
  const std::string name =
      node.prefix.empty() ? "the model" : "'" + node.prefix.substr(0, node.prefix.size() - 1) + "'";
  raise(PyExc_ValueError,
        c10::str("WeightLoader: ", name, " has ", what,
                 ", which cannot run when each rank reads only its shard; remove it if it changes "
                 "no weight, or else use load_state_dict before sharding"));
}

}  // namespace

void check_load_hooks(const ModelState& state) {
  std::unordered_set<PyTypeObject*> seen;
  for (const ModuleNode& node : state.nodes()) {
    for (const char* hooks : {"_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"}) {
      for (const auto [id, hook] : py::dict(node.module.attr(hooks))) {
        if (!is_known(hook.cast<py::object>())) refuse(node, "a hook for loading its state dict");
      }
    }
    if (seen.insert(Py_TYPE(node.module.ptr())).second &&
        !is_known(py::type::of(node.module).attr("_load_from_state_dict"))) {
      refuse(node, "its own _load_from_state_dict");
    }
  }
}

std::unordered_map<std::string, py::object> modules_with_extra_state(const ModelState& state) {
  const py::object absent = import("torch.nn").attr("Module").attr("set_extra_state");
  std::unordered_map<std::string, py::object> modules;
  for (const ModuleNode& node : state.nodes()) {
    if (absent.is(py::object(py::type::of(node.module).attr("set_extra_state")))) continue;
    for (const std::string& prefix : {node.prefix, node.base_prefix}) {
      modules.emplace(prefix + "_extra_state", node.module);
    }
  }
  return modules;
}

}  // namespace assay::python
