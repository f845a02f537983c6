// Making one model share, or copy, the state of another with the same structure.
#include <c10/core/GradMode.h>
#include <c10/util/hash.h>

#include <unordered_set>

#include "assay/modules/bindings.h"
#include "assay/modules/tree.h"
#include "assay/operator/storage.h"

namespace assay::python {
namespace {

// A target module and its source.
using Pair = std::pair<PyObject*, PyObject*>;

// An entry of the target's `_modules`, `_parameters` or `_buffers`.
struct Change {
  py::object slots, name, before, after;
};

// Both utilities plan first and change last, so that a failure leaves the target as it was.
void commit(const std::vector<Change>& changes) {
  std::size_t done = 0;
  try {
    for (; done < changes.size(); ++done) {
      changes[done].slots[changes[done].name] = changes[done].after;
    }
  } catch (...) {  // A TorchScript module checks the types of what it is given.
    while (done-- > 0) changes[done].slots[changes[done].name] = changes[done].before;
    throw;
  }
}

class TiePlan {
 public:
  explicit TiePlan(bool keep_adapters) : keep_adapters_(keep_adapters) {}

  void add_children(const py::object& target, const py::object& source) {
    if (planned_.contains({target.ptr(), source.ptr()})) return;
    for (const auto& [name, child] : members(source, "_modules")) add(target, name, child);
    planned_.emplace(target.ptr(), source.ptr());
  }

  const std::vector<Change>& changes() const { return changes_; }

 private:
  static constexpr const char* kName = "tie_untrained_submodules";

  void add(const py::object& parent, const py::object& name, const py::object& source) {
    const py::object target = child_of(parent, name);
    if (target.is_none() || target.is(source)) return;
    const Descent descent(kName);
    if (is_adapted(target, source)) return add(target, py::str("base_layer"), source);
    const Census::Kinds kinds = census_.of(source);
    // With no parameters there is no memory to save, only a mode and statistics to mix up.
    if (!kinds.trainable && !kinds.frozen) return;
    if (kinds.trainable || census_.of(target).trainable || loses_adapter(target, source)) {
      return add_children(target, source);
    }
    changes_.push_back({parent.attr("_modules"), name, target, source});
  }

  bool is_adapted(const py::object& target, const py::object& source) const {
    const auto is_lora = [](const py::object& module) {
      return is_instance_of(module, "peft.tuners.lora.layer", "LoraLayer");
    };
    return keep_adapters_ && is_lora(target) && !is_lora(source);
  }

  // Whether the target has a LoRA layer, at any depth, where the source has none.
  bool loses_adapter(const py::object& target, const py::object& source) {
    if (!keep_adapters_) return false;
    const Pair pair{target.ptr(), source.ptr()};
    if (const auto found = loses_.find(pair); found != loses_.end()) return found->second;
    const Descent descent(kName);
    bool loses = is_adapted(target, source);
    for (const auto& [name, child] : members(target, "_modules")) {
      loses = loses || loses_adapter(child, source.is_none() ? source : child_of(source, name));
    }
    return loses_[pair] = loses;
  }

  bool keep_adapters_;
  Census census_{kName};
  std::unordered_set<Pair, c10::hash<Pair>> planned_;
  std::unordered_map<Pair, bool, c10::hash<Pair>> loses_;
  std::vector<Change> changes_;
};

class ClonePlan {
 public:
  void add(const py::object& target, const py::object& source, bool recursive) {
    if (planned_.contains({target.ptr(), source.ptr()})) return;
    const Descent descent("clone_params");
    for (const bool parameters : {true, false}) {
      const char* kind = parameters ? "_parameters" : "_buffers";
      for (const auto& [name, tensor] : members(source, kind)) {
        const py::object before = counterpart(target, kind, name);
        Copy& copy = copies_[tensor.ptr()];
        copy.is_parameter |= parameters;
        if (before.is(tensor)) copy.tensor = tensor;
        changes_.push_back({target.attr(kind), name, before, tensor});
      }
    }
    if (!recursive) return;
    for (const auto& [name, child] : members(source, "_modules")) {
      const py::object twin = counterpart(target, "_modules", name);
      if (!twin.is_none()) add(twin, child, true);
    }
    planned_.emplace(target.ptr(), source.ptr());
  }

  std::vector<Change> make_copies() {
    std::vector<Change> changes = changes_;
    for (Change& change : changes) {
      Copy& copy = copies_[change.after.ptr()];
      if (!copy.tensor) copy.tensor = independent_copy(change.after, copy.is_parameter);
      change.after = copy.tensor;
    }
    return changes;
  }

 private:
  // What stands for one source tensor everywhere in the target, which keeps ties. It is that
  // tensor itself if the target already shares it.
  struct Copy {
    py::object tensor;
    bool is_parameter = false;
  };

  static py::object counterpart(const py::object& target, const char* kind,
                                const py::object& name) {
    const py::object slots = target.attr(kind);
    if (!slots.contains(name)) {
      raise(PyExc_KeyError,
            py::str("clone_params: the source has {!r} in {}, and the target's {} does not")
                .format(name, kind, py::type::handle_of(target).attr("__name__")));
    }
    return slots[name];
  }

  static py::object independent_copy(const py::object& tensor, bool is_parameter) {
    check_storage("clone_params", "a source tensor", tensor.cast<at::Tensor>());
    // The flag that `clone` would give, so a copy made under no_grad is frozen.
    const bool trains = c10::GradMode::is_enabled() && truthy(tensor.attr("requires_grad"));
    const py::object copy = tensor.attr("detach")().attr("clone")();
    if (is_parameter) return import("torch.nn").attr("Parameter")(copy, trains);
    // A buffer that only carries a graph must stay open to updates in place.
    return copy.attr("requires_grad_")(trains && truthy(tensor.attr("is_leaf")));
  }

  std::unordered_set<Pair, c10::hash<Pair>> planned_;
  std::unordered_map<PyObject*, Copy> copies_;
  std::vector<Change> changes_;  // Each `after` is still the source's tensor.
};

void tie_untrained_submodules(const py::object& target, const py::object& source,
                              const py::object& keep_adapters) {
  TiePlan plan(truthy(keep_adapters));
  plan.add_children(target, source);
  commit(plan.changes());
}

void clone_params(const py::object& target, const py::object& source, const py::object& recursive) {
  ClonePlan plan;
  plan.add(target, source, truthy(recursive));
  commit(plan.make_copies());
}

}  // namespace

void bind_sharing(py::module_& module) {
  module.def(
      "tie_untrained_submodules", &tie_untrained_submodules, "tgt_module"_a, "src_module"_a,
      "tie_tgt_lora_base_layer"_a = false,
      "tie_untrained_submodules(tgt_module, src_module, tie_tgt_lora_base_layer=False)\n--\n\n"
      "Make the target use the source's submodules wherever both are frozen.\n"
      "With the flag, a LoRA layer that only the target has stays, and shares its base layer.");
  module.def("clone_params", &clone_params, "tgt_module"_a, "src_module"_a, "recursive"_a = true,
             "clone_params(tgt_module, src_module, recursive=True)\n--\n\n"
             "Give the target independent copies of the source's parameters and buffers.\n"
             "Ties within the source are kept, and what the two already share stays shared.");
}

}  // namespace assay::python
