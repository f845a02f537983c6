#include "assay/lora/peft_layer.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "assay/lora/lora.h"
#include "assay/lora/patch.h"
#include "assay/lora/saved.h"
#include "assay/operator/storage.h"
#include "assay/operator/tensors.h"

namespace assay::python {
namespace {

using at::Tensor;
using Names = std::vector<std::string>;

py::str norm_key(const std::string& adapter) { return {adapter + "-weight_norm"}; }

// Importing a loaded module again is slow next to merging a small layer.
py::module_ peft() {
  constexpr const char* kName = "peft.tuners.lora.layer";
  PyObject* loaded = PyDict_GetItemString(PyImport_GetModuleDict(), kName);
  return loaded == nullptr ? import(kName) : py::reinterpret_borrow<py::module_>(loaded);
}

py::object child(const py::handle& module, const char* name) {
  return module.attr("_modules")[name];
}

py::object base_of(const py::handle& module) {
  py::object base = child(module, "base_layer");
  while (base.attr("_modules").contains("base_layer")) base = child(base, "base_layer");
  return base;
}

bool flag(const py::handle& module, const char* flags, const std::string& adapter) {
  return truthy(module.attr(flags).attr("get")(adapter));
}

bool holds(const py::handle& module, const std::string& adapter) {
  // The first is quick. AdaLoRA's `lora_A` holds parameters, and no modules.
  const py::object a = child(module, "lora_A");
  return a.attr("_modules").contains(adapter) || a.contains(adapter) ||
         child(module, "lora_embedding_A").contains(adapter);
}

// The memory of a module's own parameter if the core can work on it, and otherwise undefined. As
// with `.data`, autograd does not see changes to it.
Tensor plain_parameter(const py::handle& module, const std::string& name) {
  const py::object parameter = module.attr("_parameters").attr("get")(name);
  if (!THPVariable_CheckExact(parameter.ptr())) return {};
  const Tensor& tensor = THPVariable_Unpack(parameter.ptr());
  const bool plain =
      is_kernel_dtype(tensor.scalar_type()) && tensor.layout() == at::kStrided && !tensor.is_meta();
  return plain ? tensor.variable_data() : Tensor();
}

Names merged_names(const py::handle& module) {
  return module.attr("merged_adapters").cast<Names>();
}

// Those of the requested adapters that the layer has, and has not merged.
Names pending_names(const py::handle& module, const py::object& requested) {
  if (py::isinstance<py::str>(requested)) {
    raise(PyExc_TypeError,
          "patch_lora_merge: adapter_names needs a list of names, got the string " +
              py::repr(requested).cast<std::string>());
  }
  const Names merged = merged_names(module);
  const py::object wanted = requested.is_none() ? module.attr("active_adapters") : requested;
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
  for (const py::handle item : module.attr("named_parameters")()) {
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
      import("builtins").attr("next")(base_of(module).attr("parameters")(), py::none());
  if (first.is_none() || truthy(first.attr("is_meta"))) return;
  const py::object device = first.attr("device"), caches = module.attr("_caches");
  for_each_parameter(module, adapters, [&](const py::object& parameter) {
    if (truthy(parameter.attr("is_meta")) || device.equal(parameter.attr("device"))) return;
    parameter.attr("data") = parameter.attr("data").attr("to")(device);
  });
  for (const std::string& adapter : adapters) {
    const py::str key = norm_key(adapter);
    if (caches.contains(key)) caches[key] = caches[key].attr("to")(device);
  }
}

// A layer as the core takes it: every weight a matrix of outputs by inputs, on one device.
class Fusable {
 public:
  struct Part {
    std::string name;
    Adapter adapter;
    Tensor magnitude, bias, norm;
  };

  // Empty if the layer, or any of its merged or `pending` adapters, must be left to PEFT.
  static std::optional<Fusable> of(const PeftLayer& layer, const Names& pending) {
    Fusable fusable(layer.module);
    if (layer.enclosed || !fusable.read_base()) return std::nullopt;
    const py::object caches = layer.module.attr("_caches");
    for (const std::string& name : merged_names(layer.module)) {
      Part& part = fusable.merged_.emplace_back(Part{name});
      if (!fusable.read_adapter(part)) return std::nullopt;
      if (!part.magnitude.defined()) continue;
      if (!caches.contains(norm_key(name))) return std::nullopt;
      set_norm(part, fusable.nearby(caches[norm_key(name)].cast<Tensor>()));
    }
    for (const std::string& name : pending) {
      if (!fusable.read_adapter(fusable.pending_.emplace_back(Part{name}))) return std::nullopt;
    }
    return fusable;
  }

  // DoRA's norm is that of the unmerged weight plus its own product, as in the forward pass.
  void find_norms() {
    for (Part& part : pending_) {
      if (!part.magnitude.defined()) continue;
      LoraUpdate alone = unmerging();
      alone.merge(part.adapter);
      set_norm(part, alone.norms().view(part.magnitude.sizes()));
    }
  }

  bool stays_finite() const {
    const Tensor bias = moved_bias(pending_, 1);
    return merging().stays_finite() && (!bias.defined() || bias.isfinite().all().item<bool>());
  }

  // From its first write on, this and `unmerge` run no Python code, so no signal can part the
  // weights from the list of merged adapters.
  void merge(std::optional<Saved>& saved) const {
    const Tensor bias = moved_bias(pending_, 1);
    if (saved && bias.defined()) {
      saved->copy("bias");
      saved->expect("bias", bias);
    }
    {
      const py::gil_scoped_release release;
      if (saved) {
        saved->steps.push_back({pending_.size(), merging().apply_reversibly()});
      } else {
        merging().apply();
      }
      if (bias.defined()) bias_.copy_(bias);
    }
    for (const Part& part : pending_) {
      if (part.norm.defined()) module_.attr("_caches")[norm_key(part.name)] = part.norm;
      module_.attr("merged_adapters").attr("append")(part.name);
    }
  }

  void unmerge(const std::optional<Saved>& saved) const {
    std::vector<std::pair<Tensor, Tensor>> copies;
    if (saved) {
      copies = saved->targets();
    } else if (const Tensor bias = moved_bias(merged_, -1); bias.defined()) {
      copies.emplace_back(bias_, bias);
    }
    const py::gil_scoped_release release;
    saved ? revert(saved->steps, weight_) : unmerging().apply();
    for (const auto& [memory, values] : copies) memory.copy_(values);
  }

  bool has_adapters_of(const std::vector<Saved::Step>& steps) const {
    const std::vector<LoraUpdate> updates = merges_of(steps, weight_);
    for (size_t i = 0; i < steps.size(); ++i) {
      if (updates[i].operands() != steps[i].remainder.operands) return false;
    }
    return true;
  }

  bool has_weight_after(const std::vector<Saved::Step>& steps) const {
    const py::gil_scoped_release release;
    return checksum(weight_) == steps.back().remainder.merged;
  }

  // As when the base model is loaded again, or FSDP gathers it anew.
  bool has_weight_before(const std::vector<Saved::Step>& steps) const {
    const Tensor copy =
        weight_.new_empty_strided(weight_.sizes(), weight_.strides()).copy_(weight_);
    for (const LoraUpdate& update : merges_of(steps, copy)) update.apply();
    return checksum(copy) == steps.back().remainder.merged;
  }

  // For when PEFT's own code is about to change the weight.
  void replace_steps_with_a_copy(Saved& saved) const {
    const Tensor weight = plain_parameter(base_of(module_), "weight");
    const Tensor copy = weight.new_empty_strided(weight.sizes(), weight.strides()).copy_(weight);
    revert(std::exchange(saved.steps, {}), copy.as_strided(weight_.sizes(), weight_.strides()));
    saved.copies["weight"] = copy;
  }

  bool offloaded() const { return offloaded_; }

 private:
  explicit Fusable(const py::handle& module) : module_(module) {}

  static void set_norm(Part& part, const Tensor& norm) {
    part.norm = norm;
    part.adapter.factor = (part.magnitude / norm).reshape(-1);
  }

  bool inherits(const py::module_& classes, const char* name) const {
    const py::object type = classes.attr(name);
    const auto same = [&](const char* method) {
      return py::type::handle_of(module_).attr(method).is(type.attr(method));
    };
    return py::isinstance(module_, type) && same("merge") && same("unmerge") &&
           same("get_delta_weight");
  }

  bool read_base() {
    const py::object base = base_of(module_);
    const Tensor weight = plain_parameter(base, "weight");
    if (!weight.defined() || weight.dim() < 2) return false;
    bias_ = plain_parameter(base, "bias");
    const py::module_ classes = peft();
    if (inherits(classes, "Linear")) {
      if (weight.dim() != 2) return false;
      weight_ = truthy(module_.attr("fan_in_fan_out")) ? weight.t() : weight;
    } else if (inherits(classes, "Embedding")) {
      embedding_ = true;
      weight_ = weight.t();
    } else if (inherits(classes, "_ConvNd") && base.attr("groups").cast<int64_t>() == 1) {
      channels_last_ = !weight.is_contiguous();
      if (channels_last_ && !weight.movedim(1, -1).is_contiguous()) return false;
      weight_ = as_matrix(weight);
    }
    return weight_.defined();
  }

  Tensor as_matrix(const Tensor& tensor) const {
    return (channels_last_ ? tensor.movedim(1, -1) : tensor).flatten(1);
  }

  Tensor nearby(const Tensor& tensor) {
    check_storage("patch_lora_merge", "an adapter", tensor);
    if (!tensor.defined() || tensor.device() == weight_.device()) return tensor;
    offloaded_ = true;
    return tensor.to(weight_.device());
  }

  Tensor read(const char* container, const std::string& adapter, const char* parameter = "weight") {
    const py::object owner = child(module_, container).attr("_modules").attr("get")(adapter);
    return owner.is_none() ? Tensor() : nearby(plain_parameter(owner, parameter));
  }

  bool read_adapter(Part& part) {
    const std::string& name = part.name;
    if (const py::object variant = module_.attr("lora_variant").attr("get")(name);
        !variant.is_none()) {
      const py::handle type = py::type::handle_of(variant);
      if (type.attr("__module__").cast<std::string>() != "peft.tuners.lora.variants" ||
          !type.attr("__name__").cast<std::string>().starts_with("Dora")) {
        return false;
      }
      part.magnitude = read("lora_magnitude_vector", name);
      if (!part.magnitude.defined() || part.magnitude.numel() != weight_.size(0)) return false;
    }
    const auto matrix = [&](const char* modules, const char* parameters) {
      const Tensor tensor = embedding_ ? nearby(plain_parameter(child(module_, parameters), name))
                                       : read(modules, name);
      return tensor.defined() && tensor.dim() >= 2 ? as_matrix(tensor) : Tensor();
    };
    const Tensor a = matrix("lora_A", "lora_embedding_A"), b = matrix("lora_B", "lora_embedding_B");
    if (!a.defined() || !b.defined() || b.size(0) != weight_.size(0) || b.size(1) != a.size(0) ||
        a.size(1) != weight_.size(1)) {
      return false;
    }
    part.adapter = {b, a, module_.attr("scaling")[py::str(name)].cast<double>()};
    if (embedding_ || !flag(module_, "lora_bias", name)) return true;
    part.bias = read("lora_B", name, "bias");
    return part.bias.defined() && bias_.defined();
  }

  LoraUpdate merging() const {
    LoraUpdate update(weight_);
    for (const Part& part : pending_) update.merge(part.adapter);
    return update;
  }

  LoraUpdate unmerging() const {
    LoraUpdate update(weight_);
    for (auto part = merged_.rbegin(); part != merged_.rend(); ++part)
      update.unmerge(part->adapter);
    return update;
  }

  // The base layer's new bias, or undefined if these adapters have none.
  Tensor moved_bias(const std::vector<Part>& parts, double sign) const {
    Tensor sum;
    for (const Part& part : parts) {
      if (!part.bias.defined()) continue;
      if (!sum.defined()) sum = bias_.to(at::promote_types(bias_.scalar_type(), at::kFloat));
      sum = sum.add(part.bias, sign * part.adapter.scale);
    }
    return sum.defined() ? sum.to(bias_.scalar_type()) : sum;
  }

  std::vector<LoraUpdate> merges_of(const std::vector<Saved::Step>& steps,
                                    const Tensor& weight) const {
    std::vector<LoraUpdate> updates;
    size_t next = 0;
    for (const Saved::Step& step : steps) {
      LoraUpdate& update = updates.emplace_back(weight);
      for (size_t i = 0; i < step.adapters; ++i) update.merge(merged_.at(next++).adapter);
    }
    return updates;
  }

  void revert(const std::vector<Saved::Step>& steps, const Tensor& weight) const {
    const std::vector<LoraUpdate> updates = merges_of(steps, weight);
    for (size_t i = steps.size(); i-- > 0;) updates[i].revert(steps[i].remainder);
  }

  py::handle module_;
  Tensor weight_, bias_;
  std::vector<Part> merged_, pending_;
  bool embedding_ = false, channels_last_ = false, offloaded_ = false;
};

// Whether nobody has put a method of their own on this one layer.
bool is_of_class(const py::handle& module, const char* name, const py::object& method) {
  return py::getattr(method, "__func__", py::none()).is(py::type::handle_of(module).attr(name));
}

[[noreturn]] void refuse(PyObject* type, const PeftLayer& layer, const std::string& problem) {
  raise(type, "patch_lora_merge: '" + layer.name + "' " + problem);
}

// The base layer's parameters by name, without those of the adapters that it encloses.
// For `target_parameters`, PEFT stacks one layer for each parameter over the same base. Else None.
py::object targeted_parameter(const py::handle& module) {
  return module.attr("__dict__").attr("get")("parameter_name");
}

py::dict base_parameters(const py::handle& module) {
  py::dict parameters;
  if (const py::object name = targeted_parameter(module); !name.is_none()) {
    parameters[name] = base_of(module).attr(name);
    return parameters;
  }
  for (const py::handle item : base_of(module).attr("named_parameters")()) {
    const auto [name, parameter] = item.cast<std::pair<std::string, py::object>>();
    if (name.find("lora_") == std::string::npos) parameters[py::str(name)] = parameter;
  }
  return parameters;
}

// Where a subtraction would be sure to ruin the base weight.
void check_can_subtract(const PeftLayer& layer, const Saved& saved,
                        const std::optional<Fusable>& fusable) {
  if (saved.steps.empty()) return;
  const bool is_sharded =
      !fusable && py::hasattr(base_of(layer.module).attr("weight"), "placements");
  const bool has_other_adapters =
      fusable && !fusable->has_adapters_of(saved.steps) && fusable->has_weight_after(saved.steps);
  if (!is_sharded && !has_other_adapters) return;
  raise(PyExc_ValueError,
        "patch_lora_unmerge: needs '" + layer.name + "' as it was merged, but " +
            (is_sharded ? "it has been sharded since; unshard it"
                        : "its adapters have changed since; put their values and scales back") +
            ", or pass exact=False to subtract them as they are");
}

// What the layer has saved, unless its weights have changed since.
std::optional<Saved> current_saved(const PeftLayer& layer, const std::optional<Fusable>& fusable) {
  const py::object base = base_of(layer.module);
  std::optional<Saved> saved = Saved::from(layer.module, base);
  if (!saved || saved->steps.empty()) return saved;
  if (fusable && fusable->has_adapters_of(saved->steps) && fusable->has_weight_after(saved->steps))
    return saved;
  check_can_subtract(layer, *saved, fusable);
  return !fusable && truthy(base.attr("weight").attr("is_meta")) ? saved : std::nullopt;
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
                       !child(layer.module, "base_layer").is(base_of(layer.module));
  return stacked && targeted_parameter(layer.module).is_none();
}

// Describes a base parameter that is no plain tensor of floats, if there is one.
std::string quantised_parameter(const py::handle& module) {
  for (const auto& [name, parameter] : base_parameters(module)) {
    const bool plain =
        THPVariable_CheckExact(parameter.ptr()) || py::hasattr(parameter, "placements");
    if (plain && is_kernel_dtype(THPVariable_Unpack(parameter.ptr()).scalar_type())) continue;
    return name.cast<std::string>() + " is a " + Py_TYPE(parameter.ptr())->tp_name + " of " +
           py::str(parameter.attr("dtype")).cast<std::string>();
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
  check_storage("patch_lora_merge", "'" + layer.name + "'", plain_parameter(base, "weight"));
  if (const py::object groups = base.attr("__dict__").attr("get")("groups", 1);
      !groups.equal(py::int_(1)) && py::isinstance(module, peft().attr("_ConvNd"))) {
    refuse(PyExc_NotImplementedError, layer,
           "needs a convolution of one group, got " + py::str(groups).cast<std::string>());
  }
  Names all = merged_names(module);
  all.insert(all.end(), pending.begin(), pending.end());
  std::string biased;
  for (const std::string& name : all) {
    // In the forward pass DoRA scales an earlier adapter's bias, which PEFT could not unmerge.
    if (!biased.empty() && flag(module, "use_dora", name)) {
      refuse(PyExc_ValueError, layer,
             "cannot merge DoRA after an adapter with lora_bias, here '" + biased + "'");
    }
    if (!flag(module, "lora_bias", name)) continue;
    biased = name;
    if (py::getattr(base, "bias", py::bool_(true)).is_none()) {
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
      if (!THPVariable_CheckExact(parameter.ptr()) || truthy(parameter.attr("is_meta"))) return;
      finite = finite && truthy(parameter.attr("isfinite")().attr("all")());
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
    unmerge_layer({call.self, name}, std::nullopt, call.own);
    return py::none();
  };
  Patch::install(layer.module, "unmerge", restore, Saved::is_in);
}

// With the layer that a MultiheadAttention encloses.
void mark_unmerged(const py::handle& module) {
  for (const std::string& name : merged_names(module)) {
    module.attr("_caches").attr("pop")(norm_key(name), py::none());
  }
  module.attr("merged_adapters").attr("clear")();
  const py::object enclosed = child(module, "base_layer").attr("_modules").attr("get")("out_proj");
  if (!enclosed.is_none() && enclosed.attr("__dict__").contains("merged_adapters"))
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
    if (truthy(parameter.attr("is_meta"))) return merge();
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

bool is_merged(const py::handle& module) { return truthy(module.attr("merged_adapters")); }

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
  if (is_of_class(module, "merge", own)) fusable = Fusable::of(layer, pending);
  if (fusable) fusable->find_norms();
  if (request.safe) check_finite(layer, pending, fusable);
  if (fusable && is_merged(module)) {  // For PEFT's warning.
    import("peft.tuners.tuners_utils").attr("check_adapters_to_merge")(module, pending);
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
  Patch::sweep(module, "unmerge");
}

void check_unmerge(const PeftLayer& layer) {
  if (!Saved::is_in(layer.module)) return;
  if (const std::optional<Saved> saved = Saved::from(layer.module, base_of(layer.module))) {
    check_can_subtract(layer, *saved, Fusable::of(layer, {}));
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
  const bool is_fused = fusable && is_of_class(module, "unmerge", own);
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
