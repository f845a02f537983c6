// The two context managers: which layers they patch, and for how long.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include <map>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "assay/lora/patch.h"
#include "assay/lora/peft_layer.h"
#include "assay/lora/shards.h"
#include "assay/python/define.h"
#include "assay/python/lookup.h"

namespace assay::python {
namespace {

// The names that limit a merge. Having none selects every layer.
class ParameterGroup {
 public:
  explicit ParameterGroup(const py::object& names) : everything_(!truthy(names)) {
    if (everything_) return;
    for (const py::handle name : names) {
      if (py::isinstance<py::str>(name)) {
        dotted_ += "." + name.cast<std::string>() + ".\n";
      } else {
        collections_.append(name);
      }
    }
  }

  bool selects(const std::string& layer) const {
    if (everything_ || layer.empty()) return true;
    for (const py::handle collection : collections_) {
      if (collection.contains(layer)) return true;
    }
    return dotted_.find("." + layer + ".") != std::string::npos;
  }

 private:
  bool everything_;
  std::string dotted_;
  py::list collections_;
};

// A model's LoRA layers and tuners, named and ordered as by named_modules().
class Survey {
 public:
  Survey(const py::object& model, const py::object& group) : group_(group) {
    visit(model, "", nullptr);
    for (PeftLayer& layer : layers) {
      const std::string base = (layer.name.empty() ? "" : layer.name + ".") + "base_layer";
      const auto weight = weights_.find(base);
      if (weight == weights_.end()) continue;
      for (const std::string& user : users_[weight->second]) {
        if (user != base) layer.tied_to = user;
      }
    }
  }

  std::vector<PeftLayer> layers;
  std::vector<py::handle> tuners;

 private:
  // The dimensions tell a weight from a flat buffer that starts with it.
  using Memory = std::pair<const void*, int64_t>;

  static Memory memory_of(const py::handle& parameter) {
    if (THPVariable_CheckExact(parameter.ptr())) {
      const at::Tensor& tensor = THPVariable_Unpack(parameter.ptr());
      if (tensor.has_storage() && tensor.numel() > 0 && tensor.storage().data() != nullptr) {
        return {tensor.const_data_ptr(), tensor.dim()};
      }
    }
    return {parameter.ptr(), -1};
  }

  // `attention` is the MultiheadAttention layer that encloses the module, if one does.
  void visit(const py::handle& module, const std::string& name, const PeftLayer* attention) {
    // A module that is reached again is another user of its own parameters, but not of its
    // children's.
    const py::dict parameters = module.attr("_parameters"_name);
    for (const auto& [key, parameter] : parameters) {
      if (parameter.is_none()) continue;
      const Memory memory = memory_of(parameter);
      users_[memory].push_back(name);
      if (name.ends_with("base_layer") && key.equal("weight"_name)) weights_[name] = memory;
    }
    if (!seen_.emplace(module.ptr(), py::reinterpret_borrow<py::object>(module)).second) return;

    PeftLayer layer{module, name};
    const py::dict children = module.attr("_modules"_name);
    const bool is_layer = children.contains("base_layer"_name) && is_a(module, layer_type_);
    if (is_layer) {
      layer.enclosed = attention != nullptr;
      layer.selected = layer.enclosed ? attention->selected : group_.selects(name);
      layers.push_back(layer);
      if (is_a(module, attention_type_)) attention = &layer;
    } else if (is_a(module, tuner_type_)) {
      tuners.push_back(module);
    }
    const std::string prefix = name.empty() ? name : name + ".";
    for (const auto& [key, child] : children) {
      const auto part = key.cast<std::string>();
      // Most of a model's modules are its adapters' parts, which hold no layer and no base weight.
      if (is_layer && part.starts_with("lora_")) continue;
      if (child.is_none() || (part == "original_module" && runs_a_saved_copy(module))) continue;
      visit(child, prefix + part, attention);
    }
  }

  // With `modules_to_save`, the module that was copied stays in the tree, but no longer runs.
  static bool runs_a_saved_copy(const py::handle& wrapper) {
    if (!py::hasattr(wrapper, "modules_to_save")) return false;
    const py::list active = wrapper.attr("active_adapters");
    return !active.empty() && wrapper.attr("modules_to_save").contains(active[0]);
  }

  ParameterGroup group_;
  py::object layer_type_ = import("peft.tuners.lora.layer").attr("LoraLayer");
  py::object attention_type_ = import("peft.tuners.lora.layer").attr("MultiheadAttention");
  py::object tuner_type_ = import("peft.tuners.tuners_utils").attr("BaseTuner");
  std::unordered_map<PyObject*, py::object> seen_;  // Keeps the handles valid.
  std::map<Memory, std::vector<std::string>> users_;
  std::unordered_map<std::string, Memory> weights_;
};

// The patches of one `with` block.
class Patches {
 public:
  void add(const py::handle& self, const py::handle& name, Patch::Body body) {
    const auto sharded = [body = std::move(body), units = resharded_](const Patch::Call& call) {
      thread_local bool is_nested = false;  // As a layer's call is in its tuner's.
      if (is_nested) return body(call);
      for (const py::object& unit : reshard(call.self)) units->push_back(unit);
      is_nested = true;
      const auto done = c10::make_scope_exit([] { is_nested = false; });
      return body(call);
    };
    patches_.emplace_back(py::reinterpret_borrow<py::object>(self),
                          Patch::install(self, name, sharded));
  }

  Scope::Entered entered(const py::object& model) && {
    const auto end = [patches = std::move(patches_), units = resharded_](bool raised) {
      for (const auto& [self, patch] : patches) patch->end(self);
      if (raised) return;  // Perhaps on this rank alone, which would then wait for the others.
      for (const py::object& unit : *units) unit.attr("unshard"_name)();
    };
    return {end, model};
  }

 private:
  std::vector<std::pair<py::object, std::shared_ptr<Patch>>> patches_;
  // Gathered again at the end, and not after each of their layers.
  std::shared_ptr<std::vector<py::object>> resharded_ = std::make_shared<std::vector<py::object>>();
};

// A call's arguments in the order of `names`, with None for those left out.
std::vector<py::object> arguments(const Patch::Call& call, const char* method,
                                  std::initializer_list<const char*> names) {
  std::vector<py::object> values;
  size_t used = 0;
  for (const char* name : names) {
    py::object& value = values.emplace_back(py::none());
    if (values.size() <= call.args.size()) {
      value = call.args[used++];
    } else if (call.kwargs.contains(name)) {
      value = call.kwargs[name];
      ++used;
    }
  }
  if (used == call.args.size() + call.kwargs.size()) return values;
  raise(PyExc_TypeError, py::str("{}: takes the arguments {}, got {} and {}")
                             .format(method, std::vector(names), call.args, call.kwargs));
}

// A tuner changes one layer after another, so all are checked before it starts on the first.
class TunerLayers {
 public:
  TunerLayers(const Survey& survey, const py::handle& tuner) {
    const bool whole = survey.tuners.size() == 1 && survey.tuners[0].is(tuner);
    const py::set inside = whole ? py::set() : py::set(tuner.attr("modules")());
    std::vector<py::handle> modules;
    for (const PeftLayer& layer : survey.layers) {
      if (!layer.selected || (!whole && !inside.contains(layer.module))) continue;
      layers_.push_back(&layer);
      modules.push_back(layer.module);
    }
    adapters_.emplace(modules);
  }

  void check_all(const std::function<void(const PeftLayer&)>& check) const {
    for (const PeftLayer* layer : layers_) check(*layer);
  }

  void check_merges(const MergeRequest& request) const {
    check_all([&](const PeftLayer& layer) { check_merge(layer, request); });
  }

 private:
  std::vector<const PeftLayer*> layers_;
  std::optional<GatheredAdapters> adapters_;
};

// The layers that PEFT's own loop in a tuner's `method` would visit. That loop searches each layer
// for Accelerate's offload hooks, which costs a fifth of a fused merge, so it is run only if
// needed.
class TunerLoop {
 public:
  TunerLoop(const Patch::Call& call, const char* method) {
    const py::object standard = utilities_.attr("BaseTuner").attr(method);
    needs_peft = !py::getattr(call.own, "__func__", py::none()).is(standard);
    visit(call.self.attr("model"));
  }

  bool needs_peft;
  std::vector<py::object> layers;

 private:
  void visit(const py::handle& module) {
    if (needs_peft || module.is_none() || !seen_.insert(module.ptr()).second) return;
    const py::dict attributes = module.attr("__dict__"_name);
    // Iterating over a MultiheadAttention registers its merged weights again.
    needs_peft = attributes.contains("_hf_hook"_name) || is_a(module, attention_type_);
    if (is_a(module, layer_type_)) layers.push_back(py::reinterpret_borrow<py::object>(module));
    const py::dict children = attributes["_modules"_name];
    for (const auto& child : children) visit(child.second);
  }

  py::module_ utilities_ = import("peft.tuners.tuners_utils");
  py::object layer_type_ = utilities_.attr("BaseTunerLayer");
  py::object attention_type_ = import("peft.tuners.lora.layer").attr("MultiheadAttention");
  std::unordered_set<PyObject*> seen_;
};

Scope::Entered enter_merge(const py::object& model, const py::object& group, Exact exact) {
  const auto unloading = std::make_shared<bool>(false);
  const auto survey = std::make_shared<const Survey>(model, group);
  Patches patches;
  for (const PeftLayer& layer : survey->layers) {
    patches.add(layer.module, "merge"_name, [layer, exact, unloading](const Patch::Call& call) {
      const auto values = arguments(call, "merge", {"safe_merge", "adapter_names"});
      if (layer.selected) {
        if (*unloading) forget_saved(call.self);
        merge_layer(layer, {values[1], truthy(values[0]), *unloading ? false : exact}, call.own);
      }
      return py::none();
    });
    patches.add(layer.module, "unmerge"_name, [layer](const Patch::Call& call) -> py::object {
      arguments(call, "unmerge", {});
      if (!is_merged(call.self)) return call.outer();
      unmerge_layer(layer, std::nullopt, call.own);
      return py::none();
    });
  }
  for (const py::handle tuner : survey->tuners) {
    patches.add(
        tuner, "merge_adapter"_name, [survey, exact](const Patch::Call& call) -> py::object {
          const auto values = arguments(call, "merge_adapter", {"adapter_names", "safe_merge"});
          const bool safe = truthy(values[1]);
          const TunerLayers layers(*survey, call.self);
          layers.check_merges({values[0], safe, exact});
          const TunerLoop loop(call, "merge_adapter");
          if (loop.needs_peft) return call.own(*call.args, **call.kwargs);
          call.self.attr("_check_merge_allowed")();
          for (const py::object& layer : loop.layers) {
            layer.attr("merge"_name)("adapter_names"_a = values[0], "safe_merge"_a = safe);
          }
          return py::none();
        });
    patches.add(
        tuner, "merge_and_unload"_name, [survey, exact, unloading](const Patch::Call& call) {
          const auto values =
              arguments(call, "merge_and_unload", {"progressbar", "safe_merge", "adapter_names"});
          const TunerLayers layers(*survey, call.self);
          layers.check_all(check_same_sharding);
          layers.check_merges({values[2], truthy(values[1]), exact});
          const py::set inside(call.self.attr("modules")());
          for (const PeftLayer& layer : survey->layers) {
            if (layer.selected || !inside.contains(layer.module) || !would_merge(layer, values[2]))
              continue;
            raise(PyExc_ValueError,
                  "patch_lora_merge: merge_and_unload would drop the adapter of '" + layer.name +
                      "', which parameter_group leaves out; call merge_adapter and then unload for "
                      "that");
          }
          *unloading = true;
          const auto done = c10::make_scope_exit([&] { *unloading = false; });
          return call.own(*call.args, **call.kwargs);
        });
  }
  return std::move(patches).entered(model);
}

Scope::Entered enter_unmerge(const py::object& model, Exact exact) {
  const auto survey = std::make_shared<const Survey>(model, py::none());
  Patches patches;
  for (const PeftLayer& layer : survey->layers) {
    patches.add(layer.module, "unmerge"_name, [layer, exact](const Patch::Call& call) {
      arguments(call, "unmerge", {});
      if (exact == true) check_exact_unmerge(layer);
      if (is_merged(call.self)) unmerge_layer(layer, exact, call.own);
      return py::none();
    });
  }
  for (const py::handle tuner : survey->tuners) {
    patches.add(tuner, "unmerge_adapter"_name,
                [survey, exact](const Patch::Call& call) -> py::object {
                  arguments(call, "unmerge_adapter", {});
                  const TunerLayers layers(*survey, call.self);
                  if (exact != false) layers.check_all(exact ? check_exact_unmerge : check_unmerge);
                  const TunerLoop loop(call, "unmerge_adapter");
                  if (loop.needs_peft) return call.own();
                  for (const py::object& layer : loop.layers) layer.attr("unmerge"_name)();
                  return py::none();
                });
  }
  return std::move(patches).entered(model);
}

Exact exact_from(const py::object& value) { return value.is_none() ? Exact() : truthy(value); }

}  // namespace

void bind_lora(py::module_& module) {
  Patch::bind(module);
  define_context_manager(
      module, "patch_lora_merge",
      [](const py::object& model, const py::object& group, const py::object& exact) {
        return Scope([=] { return enter_merge(model, group, exact_from(exact)); });
      },
      "model"_a, "parameter_group"_a = py::none(), py::kw_only(), "exact"_a = py::none(),
      "patch_lora_merge(model, parameter_group=None, *, exact=None)\n--\n\n"
      "Inside it, the model's LoRA layers merge in place, with one rounding.\n\n"
      "Only layers that `parameter_group` names are merged, or all if it is empty. Each keeps\n"
      "what its unmerge needs to restore every bit. With exact=False none does, and with\n"
      "exact=True a layer that cannot is refused.");
  define_context_manager(
      module, "patch_lora_unmerge",
      [](const py::object& model, const py::object& exact) {
        return Scope([=] { return enter_unmerge(model, exact_from(exact)); });
      },
      "model"_a, py::kw_only(), "exact"_a = py::none(),
      "patch_lora_unmerge(model, *, exact=None)\n--\n\n"
      "Inside it, merged LoRA layers unmerge in place, and the others are silently skipped.\n\n"
      "Every bit is restored where the merge allows it. With exact=True any other layer is\n"
      "refused, and with exact=False the adapters are only subtracted.");
}

}  // namespace assay::python
