#include "assay/lora/peft_layer.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "assay/lora/fusable.h"
#include "assay/lora/patch.h"
#include "assay/lora/peft_fields.h"
#include "assay/lora/saved.h"
#include "assay/lora/shards.h"
#include "assay/operator/storage.h"
#include "assay/operator/tensors.h"

namespace assay::python {
namespace {

bool holds(const py::handle& module, const std::string& adapter) {
  // The first is quick. AdaLoRA's `lora_A` holds parameters, and no modules.
  const py::object a = child(module, "lora_A"_name);
  return a.attr("_modules"_name).contains(adapter) || a.contains(adapter) ||
         child(module, "lora_embedding_A"_name).contains(adapter);
}

// Those of the requested adapters that the layer has, and has not merged.
Names pending_names(const py::handle& module, const py::object& requested) {
  if (py::isinstance<py::str>(requested)) {
    raise(PyExc_TypeError,
          "patch_lora_merge: adapter_names needs a list of names, got the string " +
              py::repr(requested).cast<std::string>());
  }
  const Names merged = merged_names(module);
  const py::object wanted = requested.is_none() ? module.attr("active_adapters"_name) : requested;
  Names pending;
  for (const py::handle item : wanted) {
    if (!py::isinstance<py::str>(item)) continue;
    auto name = item.cast<std::string>();
    if (std::ranges::count(pending, name) > 0) {
      raise(PyExc_ValueError,
            "patch_lora_merge: needs each adapter once, got '" + name + "' twice");
    }
    if (holds(module, name) && std::ranges::count(merged, name) == 0) {
      pending.push_back(std::move(name));
    }
  }
  return pending;
}

// Calls `body` on each parameter of these adapters.
template <typename Body>
void for_each_parameter(const py::handle& module, const Names& adapters, const Body& body) {
  for (const py::handle item : module.attr("named_parameters"_name)()) {
    const auto [name, parameter] = item.cast<std::pair<std::string, py::object>>();
    const auto owns = [path = name + "."](const std::string& adapter) {
      return path.find("." + adapter + ".") != std::string::npos;
    };
    if (name.find("lora_") != std::string::npos && std::ranges::any_of(adapters, owns)) {
      body(parameter);
    }
  }
}

// Offloaded adapters join the base weight on its device, and stay there.
void onload(const py::handle& module, const Names& adapters) {
  const py::object first =
      import("builtins").attr("next"_name)(base_of(module).attr("parameters"_name)(), py::none());
  if (first.is_none() || truthy(first.attr("is_meta"_name))) return;
  const py::object device = first.attr("device"_name), caches = module.attr("_caches"_name);
  for_each_parameter(module, adapters, [&](const py::object& parameter) {
    if (truthy(parameter.attr("is_meta"_name)) || device.equal(parameter.attr("device"_name)))
      return;
    parameter.attr("data"_name) = parameter.attr("data"_name).attr("to"_name)(device);
  });
  for (const std::string& adapter : adapters) {
    const py::str key = norm_key(adapter);
    if (caches.contains(key)) caches[key] = caches[key].attr("to"_name)(device);
  }
}

// Whether nobody has put a method of their own on this one layer.
bool is_of_class(const py::handle& module, const py::handle& name, const py::object& method) {
  return py::getattr(method, "__func__"_name, py::none())
      .is(py::type::handle_of(module).attr(name));
}

[[noreturn]] void refuse(PyObject* type, const PeftLayer& layer, const std::string& problem) {
  raise(type, "patch_lora_merge: '" + layer.name + "' " + problem);
}

// The base layer's parameters by name, without those of the adapters that it encloses.
// For `target_parameters`, PEFT stacks one layer for each parameter over the same base. Else None.
py::object targeted_parameter(const py::handle& module) {
  return module.attr("__dict__"_name).attr("get"_name)("parameter_name"_name);
}

py::dict base_parameters(const py::handle& module) {
  py::dict parameters;
  if (const py::object name = targeted_parameter(module); !name.is_none()) {
    parameters[name] = base_of(module).attr(name);
    return parameters;
  }
  for (const py::handle item : base_of(module).attr("named_parameters"_name)()) {
    const auto [name, parameter] = item.cast<std::pair<std::string, py::object>>();
    if (name.find("lora_") == std::string::npos) parameters[py::str(name)] = parameter;
  }
  return parameters;
}

// Where a subtraction would be sure to ruin the base weight.
[[noreturn]] void refuse_unmerge(const PeftLayer& layer, const std::string& change) {
  raise(PyExc_ValueError, "patch_lora_unmerge: needs '" + layer.name + "' as it was merged, but " +
                              change + ", or pass exact=False to subtract them as they are");
}

void check_can_subtract(const PeftLayer& layer, const Saved& saved,
                        const std::optional<Fusable>& fusable) {
  if (!saved.steps.empty() && fusable && !fusable->has_adapters_of(saved.steps) &&
      fusable->has_weight_after(saved.steps)) {
    refuse_unmerge(layer, "its adapters have changed since; put their values and scales back");
  }
}

// What the layer has saved, unless its weights have changed since.
std::optional<Saved> current_saved(const PeftLayer& layer, const std::optional<Fusable>& fusable) {
  check_same_sharding(layer);
  const py::object base = base_of(layer.module);
  std::optional<Saved> saved = Saved::from(layer.module, base);
  if (!saved || saved->steps.empty()) return saved;
  if (fusable && fusable->has_adapters_of(saved->steps) && fusable->has_weight_after(saved->steps))
    return saved;
  check_can_subtract(layer, *saved, fusable);
  return !fusable && truthy(base.attr("weight"_name).attr("is_meta"_name)) ? saved : std::nullopt;
}

// What is left to restore, if the weight has its old values already.
std::optional<Saved> saved_but_for_the_weight(const PeftLayer& layer,
                                              const std::optional<Fusable>& fusable) {
  std::optional<Saved> saved = Saved::from(layer.module, base_of(layer.module));
  if (!saved || !fusable || saved->steps.empty() || !fusable->has_weight_before(saved->steps))
    return std::nullopt;
  saved->copy("weight");
  saved->steps.clear();
  return saved;
}

std::optional<Saved> current_saved(const PeftLayer& layer) {
  return current_saved(layer, Fusable::of(layer, {}));
}

bool shares_with_other_adapters(const PeftLayer& layer) {
  const bool stacked = layer.name.ends_with(".base_layer") ||
                       !child(layer.module, "base_layer"_name).is(base_of(layer.module));
  return stacked && targeted_parameter(layer.module).is_none();
}

// Describes a base parameter that is no plain tensor of floats, if there is one.
std::string quantised_parameter(const py::handle& module) {
  for (const auto& [name, parameter] : base_parameters(module)) {
    const bool plain =
        THPVariable_CheckExact(parameter.ptr()) || py::hasattr(parameter, "placements");
    if (plain && is_kernel_dtype(THPVariable_Unpack(parameter.ptr()).scalar_type())) continue;
    return name.cast<std::string>() + " is a " + Py_TYPE(parameter.ptr())->tp_name + " of " +
           py::str(parameter.attr("dtype"_name)).cast<std::string>();
  }
  return "";
}

void check_can_save(const PeftLayer& layer) {
  if (shares_with_other_adapters(layer)) {
    refuse(PyExc_ValueError, layer,
           "needs its weight to itself for exact=True, but another kind of adapter merges into it");
  }
  if (is_merged(layer.module) && !current_saved(layer)) {
    refuse(PyExc_ValueError, layer,
           "needs to be unmerged for exact=True, but holds a merge that was not exact");
  }
  if (const std::string found = quantised_parameter(layer.module); !found.empty()) {
    refuse(PyExc_NotImplementedError, layer,
           "needs unquantised parameters for exact=True, but its " + found);
  }
}

// What a merge is to add to, if it is to be reversible. One that follows a reversible merge is too.
std::optional<Saved> saved_so_far(const PeftLayer& layer, Exact exact, bool is_fused) {
  if (is_merged(layer.module)) return current_saved(layer);
  if (exact == false || layer.enclosed || shares_with_other_adapters(layer)) return std::nullopt;
  if (!is_fused && !quantised_parameter(layer.module).empty()) return std::nullopt;
  return Saved(base_of(layer.module));
}

// What can be refused without arithmetic.
void check_structure(const PeftLayer& layer, const Names& pending, Exact exact) {
  const py::handle module = layer.module;
  if (!layer.tied_to.empty()) {
    refuse(PyExc_ValueError, layer,
           "needs a weight of its own, but shares it with '" + layer.tied_to +
               "', which merging would change too; untie them, or leave it out of parameter_group");
  }
  const py::object base = base_of(module);
  check_storage("patch_lora_merge", "'" + layer.name + "'", plain_parameter(base, "weight"_name));
  if (const py::object groups = base.attr("__dict__"_name).attr("get"_name)("groups"_name, 1);
      !groups.equal(py::int_(1)) && py::isinstance(module, peft().attr("_ConvNd"_name))) {
    refuse(PyExc_NotImplementedError, layer,
           "needs a convolution of one group, got " + py::str(groups).cast<std::string>());
  }
  Names all = merged_names(module);
  all.insert(all.end(), pending.begin(), pending.end());
  std::string biased;
  for (const std::string& name : all) {
    // In the forward pass DoRA scales an earlier adapter's bias, which PEFT could not unmerge.
    if (!biased.empty() && flag(module, "use_dora"_name, name)) {
      refuse(PyExc_ValueError, layer,
             "cannot merge DoRA after an adapter with lora_bias, here '" + biased + "'");
    }
    if (!flag(module, "lora_bias"_name, name)) continue;
    biased = name;
    if (py::getattr(base, "bias"_name, py::bool_(true)).is_none()) {
      refuse(PyExc_RuntimeError, layer, "needs a bias to merge lora_bias=True into, and has none");
    }
  }
  if (exact == true && !layer.enclosed) check_can_save(layer);
}

void check_finite(const PeftLayer& layer, const Names& pending,
                  const std::optional<Fusable>& fusable) {
  bool finite = true;
  if (fusable) {
    finite = fusable->stays_finite();
  } else {
    for_each_parameter(layer.module, pending, [&](const py::object& parameter) {
      if (!THPVariable_CheckExact(parameter.ptr()) || truthy(parameter.attr("is_meta"_name)))
        return;
      finite = finite && truthy(parameter.attr("isfinite"_name)().attr("all"_name)());
    });
  }
  if (finite) return;
  refuse(PyExc_ValueError, layer,
         "needs finite weights for safe_merge, but merging " +
             py::repr(py::cast(pending)).cast<std::string>() + " gives NaNs or infinities");
}

// The patch outlives the scope, because PEFT unmerges by itself too, as when adapters are disabled.
void keep_saved(const PeftLayer& layer, const Saved& saved) {
  saved.store(layer.module);
  const auto restore = [name = layer.name](const Patch::Call& call) -> py::object {
    if (!is_merged(call.self)) {
      forget_saved(call.self);
      return call.outer();
    }
    reshard(call.self);
    unmerge_layer({call.self, name}, std::nullopt, call.own);
    return py::none();
  };
  Patch::install(layer.module, "unmerge"_name, restore, Saved::is_in);
}

// With the layer that a MultiheadAttention encloses.
void mark_unmerged(const py::handle& module) {
  for (const std::string& name : merged_names(module)) {
    module.attr("_caches"_name).attr("pop"_name)(norm_key(name), py::none());
  }
  module.attr("merged_adapters"_name).attr("clear"_name)();
  const py::object enclosed =
      child(module, "base_layer"_name).attr("_modules"_name).attr("get"_name)("out_proj"_name);
  if (!enclosed.is_none() && enclosed.attr("__dict__"_name).contains("merged_adapters"_name))
    mark_unmerged(enclosed);
}

// PEFT's code can stop half way, by an error or a signal. The layer is then left unmerged.
void merge_by_peft(const PeftLayer& layer, Saved saved, const std::function<void()>& merge) {
  const py::handle module = layer.module;
  if (const std::optional<Fusable> earlier = Fusable::of(layer, {});
      earlier && !saved.steps.empty()) {
    earlier->replace_steps_with_a_copy(saved);
  }
  for (const auto& [name, parameter] : base_parameters(module)) {
    if (truthy(parameter.attr("is_meta"_name))) return merge();
    saved.copy(name.cast<std::string>());
  }
  // To find a DoRA norm, PEFT unmerges the earlier adapters, which must not use the copies up.
  forget_saved(module);
  try {
    merge();
    if (!is_merged(module)) return;
    Saved sealed = saved;
    sealed.seal();
    keep_saved(layer, sealed);
  } catch (...) {
    saved.restore();
    mark_unmerged(module);
    throw;
  }
}

}  // namespace

bool is_merged(const py::handle& module) { return truthy(module.attr("merged_adapters"_name)); }

void check_same_sharding(const PeftLayer& layer) {
  if (!Saved::is_in(layer.module)) return;
  const py::object parameters = base_of(layer.module).attr("_parameters"_name);
  const bool sharded = is_dtensor(parameters.attr("get"_name)("weight"_name));
  if (sharded == Saved::was_sharded(layer.module)) return;
  refuse_unmerge(layer, sharded ? "it has been sharded since; unmerge it before sharding"
                                : "it is gathered now; unmerge it before FSDP's pass");
}

void check_merge(const PeftLayer& layer, const MergeRequest& request) {
  const Names pending = pending_names(layer.module, request.adapter_names);
  if (pending.empty()) return;
  check_structure(layer, pending, request.exact);
  if (!request.safe) return;
  std::optional<Fusable> fusable = Fusable::of(layer, pending);
  if (fusable) fusable->find_norms();
  check_finite(layer, pending, fusable);
}

void merge_layer(const PeftLayer& layer, const MergeRequest& request, const py::object& own) {
  const py::handle module = layer.module;
  const Names pending = pending_names(module, request.adapter_names);
  if (pending.empty()) {
    own(request.safe, request.adapter_names);
    return;
  }
  check_structure(layer, pending, request.exact);
  std::optional<Fusable> fusable;
  if (is_of_class(module, "merge"_name, own)) fusable = Fusable::of(layer, pending);
  if (fusable) fusable->find_norms();
  if (request.safe) check_finite(layer, pending, fusable);
  if (fusable && is_merged(module)) {  // For PEFT's warning.
    import("peft.tuners.tuners_utils").attr("check_adapters_to_merge"_name)(module, pending);
  }

  if (!fusable || fusable->offloaded()) onload(module, pending);
  std::optional<Saved> saved = saved_so_far(layer, request.exact, fusable.has_value());
  const auto by_peft = [&] { own(request.safe, request.adapter_names); };
  if (saved && (!fusable || saved->copies.contains("weight"))) {
    return merge_by_peft(layer, std::move(*saved), by_peft);
  }
  if (fusable) fusable->merge(saved);
  forget_saved(module);
  if (!fusable) by_peft();
  if (saved) keep_saved(layer, *saved);
}

void forget_saved(const py::handle& module) {
  Saved::forget(module);
  Patch::sweep(module, "unmerge"_name);
}

void check_unmerge(const PeftLayer& layer) {
  if (!Saved::is_in(layer.module)) return;
  check_same_sharding(layer);
  const std::optional<Fusable> fusable = Fusable::of(layer, {});
  if (const std::optional<Saved> saved = Saved::from(layer.module, base_of(layer.module))) {
    check_can_subtract(layer, *saved, fusable);
  }
}

bool would_merge(const PeftLayer& layer, const py::object& adapter_names) {
  return !pending_names(layer.module, adapter_names).empty();
}

void check_exact_unmerge(const PeftLayer& layer) {
  if (layer.enclosed || !is_merged(layer.module) || current_saved(layer)) return;
  raise(PyExc_ValueError,
        "patch_lora_unmerge: exact=True needs layers as an exact merge left them, but '" +
            layer.name +
            (Saved::is_in(layer.module) ? "' or its adapters have changed since"
                                        : "' was merged without"));
}

void unmerge_layer(const PeftLayer& layer, Exact exact, const py::object& own) {
  const py::handle module = layer.module;
  const std::optional<Fusable> fusable = Fusable::of(layer, {});
  const bool is_fused = fusable && is_of_class(module, "unmerge"_name, own);
  std::optional<Saved> saved;
  if (exact != false && Saved::is_in(module)) {
    saved = current_saved(layer, fusable);
    if (!saved) saved = saved_but_for_the_weight(layer, fusable);
    if (!saved && PyErr_WarnEx(PyExc_UserWarning,
                               "patch_lora_unmerge: a weight was changed while it was merged, so "
                               "its adapters are only subtracted",
                               1) != 0) {
      throw py::error_already_set();
    }
  }
  if (!is_fused || fusable->offloaded()) onload(module, merged_names(module));
  const auto finish = [&] {
    mark_unmerged(module);
    forget_saved(module);
  };
  if (is_fused) {
    fusable->unmerge(saved);
    return finish();
  }
  if (!saved) {
    own();
    return forget_saved(module);
  }
  if (fusable && !saved->steps.empty()) fusable->replace_steps_with_a_copy(*saved);
  try {
    own();
    saved->restore();
  } catch (...) {
    saved->restore();
    finish();
    throw;
  }
  finish();
}

}  // namespace assay::python
