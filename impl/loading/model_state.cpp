#include "assay/loading/model_state.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <functional>
#include <unordered_set>

#include "assay/kernel/huge_pages.h"
#include "assay/loading/safetensors.h"

#include "assay/python/fsdp.h"
#include "assay/python/lookup.h"

namespace assay::python {
namespace {

// A class of a library that is already imported, or null: then no module can be an instance.
py::object imported_class(const char* module, const char* name) {
  const py::object found = import("sys").attr("modules").attr("get")(module);
  return py::hasattr(found, name) ? py::object(found.attr(name)) : py::object();
}

bool is_a(const py::object& module, const py::object& type) {
  return type && PyObject_TypeCheck(module.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

// FSDP gathers from a flat shard, of which the parameter is a view. A shard of rows is padded to
// the size of rank 0's.
int64_t padded_elements(const Weight& weight, const at::Tensor& local) {
  if (weight.fsdp_params.empty()) return local.numel();
  const py::object& fsdp_param = weight.fsdp_params.front();
  if (truthy(fsdp_param.attr("fsdp_placement").attr("dim"))) return local.numel();
  const py::object size = fsdp_param.attr("padded_sharded_param_size");
  return std::max(local.numel(), size.attr("numel")().cast<int64_t>());
}

bool has_room(const at::Tensor& local, int64_t elements) {
  return local.is_contiguous() && (local.storage_offset() + elements) * local.element_size() <=
                                      static_cast<int64_t>(local.storage().nbytes());
}

bool fsdp_flag(const Weight& weight, const char* flag) {
  return !weight.fsdp_params.empty() && truthy(weight.fsdp_params.front().attr(flag));
}

bool same_layout(const Weight& a, const Weight& b) {
  if (a.is_dtensor != b.is_dtensor || a.fsdp_params.empty() != b.fsdp_params.empty()) return false;
  return !a.is_dtensor || (a.tensor.attr("device_mesh").equal(b.tensor.attr("device_mesh")) &&
                           a.tensor.attr("placements").equal(b.tensor.attr("placements")));
}

at::TensorOptions target_options(const Weight& weight, at::Device device) {
  return at::device(fsdp_flag(weight, "offload_to_cpu") ? at::Device(at::kCPU) : device)
      .dtype(weight.dtype);
}

bool is_trained(const Weight& weight) { return truthy(weight.tensor.attr("requires_grad")); }

py::object dtensor_like(const py::object& old, const at::Tensor& local) {
  py::object spec = old.attr("_spec");
  const py::object wrapped = py::cast(local);
  const py::object meta = spec.attr("tensor_meta");
  if (const py::object dtype = wrapped.attr("dtype"); !dtype.is(meta.attr("dtype"))) {
    spec = spec.attr("shallow_copy_with_tensor_meta")(meta.attr("_replace")("dtype"_a = dtype));
  }
  return py::type::of(old)(wrapped, spec, "requires_grad"_a = old.attr("requires_grad"));
}

// A tensor of the same class and attributes, over other memory.
py::object tensor_like(const py::object& old, const at::Tensor& local) {
  py::object fresh = is_dtensor(old) ? dtensor_like(old, local)
                                     : import("torch").attr("Tensor").attr("_make_subclass")(
                                           py::type::of(old), local, old.attr("requires_grad"));
  fresh.attr("__dict__").attr("update")(old.attr("__dict__"));
  return fresh;
}

// Keeps the Python object where Torch allows it, since an optimizer may already hold it.
void replace_memory(Weight& weight, const at::Tensor& local) {
  const py::object old = weight.tensor;
  if (weight.is_parameter) old.attr("grad") = py::none();
  if (weight.is_parameter && weight.had_values && !weight.is_dtensor) {
    old.attr("data") = local;
    return;
  }
  const py::object fresh = tensor_like(old, local);
  if (!weight.is_parameter) {
    weight.tensor = fresh;
    return;
  }
  try {
    import("torch.utils").attr("swap_tensors")(old, fresh);
  } catch (const py::error_already_set& error) {
    // It refuses, before any change, a tensor that has a weak reference or a view.
    if (!error.matches(PyExc_RuntimeError)) throw;
    weight.tensor = fresh;
  }
}

// Visits each box of the whole tensor that the shard keeps, with its place in the local tensor.
void for_each_box(const at::Tensor& whole, const Shard& shard, const at::Tensor& local, int64_t dim,
                  const std::function<void(const at::Tensor&, const at::Tensor&)>& visit) {
  while (dim < whole.dim() && whole.size(dim) == local.size(dim)) ++dim;
  if (dim == whole.dim()) return visit(whole, local);
  const auto kept = [&](int64_t index) {
    return shard.local_index(dim, index + 1) > shard.local_index(dim, index);
  };
  for (int64_t begin = 0, size = whole.size(dim); begin < size; ++begin) {
    if (!kept(begin)) continue;
    int64_t end = begin + 1;
    while (end < size && kept(end)) ++end;
    for_each_box(whole.narrow(dim, begin, end - begin), shard,
                 local.narrow(dim, shard.local_index(dim, begin), end - begin), dim + 1, visit);
    begin = end;
  }
}

}  // namespace

struct ModelState::Hosts {
  py::object ddp = import("torch.nn.parallel").attr("DistributedDataParallel");
  py::object data_parallel = import("torch.nn").attr("DataParallel");
  py::object pretrained = imported_class("transformers.modeling_utils", "PreTrainedModel");
  py::object peft_model = imported_class("peft.peft_model", "PeftModel");
  py::object mixed_model = imported_class("peft.mixed_model", "PeftMixedModel");
  py::object tuner = imported_class("peft.tuners.tuners_utils", "BaseTuner");
  py::object tuner_layer = imported_class("peft.tuners.tuners_utils", "BaseTunerLayer");
  py::object training_wrapper = imported_class("peft.utils.other", "AuxiliaryTrainingWrapper");
};

ModelState::ModelState(const py::object& model, Ties ties) {
  if (!py::isinstance(model, import("torch.nn").attr("Module"))) {
    raise(PyExc_TypeError,
          c10::str("WeightLoader: needs an nn.Module, got ", Py_TYPE(model.ptr())->tp_name));
  }
  survey({.module = model}, {}, Hosts());
  add_base_aliases();
  add_fsdp_groups();
  if (ties == Ties::kAlsoDeclared) add_declared_ties();
  for (const auto& weight : owned_) {
    if (!weight->slots.empty()) weights_.push_back(weight.get());
  }
  by_tensor_.clear();
}

void ModelState::survey(ModuleNode visited, const Spellings& spellings, const Hosts& hosts) {
  const int64_t node = std::ssize(nodes_);
  const py::object module = visited.module;
  const bool is_data_parallel = is_a(module, hosts.ddp) || is_a(module, hosts.data_parallel);
  const bool is_peft_model = is_a(module, hosts.peft_model) || is_a(module, hosts.mixed_model);
  const bool is_tuner = is_a(module, hosts.tuner);
  const bool is_training_wrapper = is_a(module, hosts.training_wrapper);
  const bool holds_copies = visited.is_copy && !nodes_[visited.parent].is_copy;
  visited.under_ddp |= is_a(module, hosts.ddp);
  if (is_a(module, hosts.tuner_layer)) visited.adapter_of = node;
  if (visited.pretrained < 0 && is_a(module, hosts.pretrained)) {
    require_recent_transformers();
    visited.pretrained = node;
  }
  nodes_.push_back(visited);
  if (visited.prefix.empty()) root_ = node;
  spans_ranks_ |= is_data_parallel;
  if (class_has(module, "_get_fsdp_state")) module.attr("reshard")();
  add_tensors(node, spellings);

  for (const py::handle item : module.attr("_modules").attr("items")()) {
    const auto [name, child] = item.cast<std::pair<std::string, py::object>>();
    if (child.is_none()) continue;
    const bool is_wrapped = is_wrapper_name(name) || (is_data_parallel && name == "module");
    const bool is_base_model = is_peft_model ? name == "base_model" : is_tuner && name == "model";
    const bool is_base_layer = name == "base_layer" || is_training_wrapper || holds_copies;

    ModuleNode below = visited;
    below.module = child;
    below.parent = node;
    below.name = name;
    below.is_copy |= is_training_wrapper && name == "modules_to_save";
    if (name == "base_layer") below.adapter_of = -1;
    if ((is_peft_model || is_tuner) && !is_base_model && !is_wrapped) below.adapter_of = node;

    const std::string part = name + ".";
    if (!is_wrapped && !is_base_model) {
      below.prefix += part;
      if (!is_base_layer) below.base_prefix += part;
    }
    survey(std::move(below),
           {spellings.full + part, is_wrapped ? spellings.with_peft : spellings.with_peft + part},
           hosts);
  }
}

void ModelState::add_tensors(int64_t node, const Spellings& spellings) {
  const ModuleNode& owner = nodes_[node];
  for (const bool is_parameter : {true, false}) {
    const py::object registry = owner.module.attr(is_parameter ? "_parameters" : "_buffers");
    for (const py::handle item : registry.attr("items")()) {
      const auto [attribute, tensor] = item.cast<std::pair<py::object, py::object>>();
      if (tensor.is_none()) continue;
      const bool is_persistent =
          is_parameter || !owner.module.attr("_non_persistent_buffers_set").contains(attribute);
      Weight*& weight = by_tensor_[tensor.ptr()];
      if (weight == nullptr) {
        const at::Tensor& unpacked = THPVariable_Unpack(tensor.ptr());
        weight = owned_.emplace_back(std::make_unique<Weight>()).get();
        weight->tensor = tensor;
        weight->shape = unpacked.sizes().vec();
        weight->dtype = unpacked.scalar_type();
        weight->is_persistent = is_persistent;
        weight->is_dtensor = is_dtensor(tensor);
        weight->had_values = !local_tensor(tensor).is_meta();
        spans_ranks_ |= weight->is_dtensor;
      }
      weight->is_parameter |= is_parameter;
      weight->is_persistent |= is_persistent;
      const std::string last = py::str(attribute);
      Slot& slot = weight->slots.emplace_back(
          Slot{node, registry, attribute, owner.prefix + last, owner.base_prefix + last});
      by_name_[slot.name] = weight;
      for (const std::string& alias : {spellings.full + last, spellings.with_peft + last}) {
        if (by_name_.emplace(alias, weight).second) slot.aliases.push_back(alias);
      }
    }
  }
}

// After the survey, so that an exact name outranks an alias.
void ModelState::add_base_aliases() {
  for (const auto& weight : owned_) {
    for (Slot& slot : weight->slots) {
      if (nodes_[slot.node].is_copy) continue;
      if (by_name_.emplace(slot.base_name, weight.get()).second) {
        slot.aliases.push_back(slot.base_name);
      }
    }
  }
}

void ModelState::add_fsdp_groups() {
  std::unordered_set<PyObject*> seen;  // Modules that were sharded together share their groups.
  for (const ModuleNode& node : nodes_) {
    if (!class_has(node.module, "_get_fsdp_state")) continue;
    for (const py::object& group : fsdp_groups_of(node.module)) {
      if (seen.insert(group.ptr()).second) fsdp_groups_.push_back(group);
    }
  }
  for (const py::object& group : fsdp_groups_) {
    for (const auto& fsdp_param : group.attr("fsdp_params").cast<std::vector<py::object>>()) {
      // Its own `sharded_param` is stale if the model was tied after it was sharded.
      const py::object info = fsdp_param.attr("_module_info");
      const py::object tensor = info.attr("module").attr(info.attr("param_name"));
      const auto found = by_tensor_.find(tensor.ptr());
      if (found != by_tensor_.end()) found->second->fsdp_params.push_back(fsdp_param);
    }
  }
}

void ModelState::add_declared_ties() {
  const auto tie_end = [&](const std::string& name) {
    Weight* weight = find(name);
    if (weight != nullptr) {
      for (Slot& slot : weight->slots) slot.in_declared_tie |= slot.answers_to(name);
    }
    return weight;
  };
  for (const ModuleNode& node : nodes_) {
    if (!class_has(node.module, "get_expanded_tied_weights_keys")) continue;
    const py::object declared = node.module.attr("get_expanded_tied_weights_keys")();
    for (const auto& [target, source] : declared.cast<std::map<std::string, std::string>>()) {
      const std::string head = node.base_prefix + target, tail = node.base_prefix + source;
      if (find(head) == nullptr) absent_ends_[head] = tail;
      if (find(tail) == nullptr) absent_ends_[tail] = head;
      declare_tie(tie_end(head), tie_end(tail));
    }
  }

  // A model outside transformers declares its tie with a config and two getters.
  const py::object& model = root();
  const py::object config = py::getattr(model, "config", py::none());
  if (config.is_none() || class_has(model, "get_expanded_tied_weights_keys") ||
      !truthy(py::getattr(config, "tie_word_embeddings", py::bool_(true)))) {
    return;
  }
  const auto embedding = [&](const char* getter) -> Weight* {
    if (!py::hasattr(model, getter)) return nullptr;
    const py::object module = model.attr(getter)();
    const auto found = by_tensor_.find(py::getattr(module, "weight", py::none()).ptr());
    if (found == by_tensor_.end()) return nullptr;
    for (Slot& slot : found->second->slots) {
      for (int64_t node = slot.node; node >= 0; node = nodes_[node].parent) {
        slot.in_declared_tie |= nodes_[node].module.is(module);
      }
    }
    return found->second;
  };
  declare_tie(embedding("get_output_embeddings"), embedding("get_input_embeddings"));
}

void ModelState::declare_tie(Weight* target, Weight* source) {
  if (target == nullptr || source == nullptr || target == source) return;
  if (target->shape != source->shape || target->is_parameter != source->is_parameter) return;
  if (!same_layout(*target, *source)) {
    target->twin = source;
    source->twin = target;
    return;
  }
  std::ranges::move(target->slots, std::back_inserter(source->slots));
  std::ranges::move(target->fsdp_params, std::back_inserter(source->fsdp_params));
  target->slots.clear();
  target->tensor = py::none();
  target->twin = source;  // With no slots left, it only forwards `find`.
}

Weight* ModelState::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  Weight* weight = found == by_name_.end() ? nullptr : found->second;
  while (weight != nullptr && weight->slots.empty()) weight = weight->twin;
  return weight;
}

Weight* ModelState::original_of(const Weight& weight) const {
  if (!node_of(weight).is_copy) return nullptr;
  Weight* original = find(weight.slots.front().base_name);
  return original == &weight ? nullptr : original;
}

Weight* ModelState::tied_to_absent(const std::string& name) const {
  const auto found = absent_ends_.find(name);
  return found == absent_ends_.end() ? nullptr : find(found->second);
}

Weight* ModelState::untie(const std::string& name, const std::string& other) {
  Weight& tied = *find(name);
  const auto slot_named = [&](const std::string& wanted) {
    return *std::ranges::find_if(tied.slots,
                                 [&](const Slot& slot) { return slot.answers_to(wanted); });
  };
  const Slot leaving = slot_named(name), staying = slot_named(other);
  // A module that has two names is still one place.
  const auto leaves = [&](const Slot& slot) {
    return slot.registry.is(leaving.registry) && slot.attribute.equal(leaving.attribute);
  };
  if (!leaving.in_declared_tie || !staying.in_declared_tie || leaves(staying)) return nullptr;

  const py::object held = leaving.held();
  const auto shares = [&](const Slot& slot) { return !leaves(slot) && slot.held().is(held); };
  const bool is_shared = std::ranges::any_of(tied.slots, shares);
  const bool under_ddp = tied.is_parameter && nodes_[leaving.node].under_ddp;
  if (is_shared && (under_ddp || !tied.fsdp_params.empty())) {
    throw CheckpointError(c10::str("'", other, "' and '", name, "' differ in the checkpoint, but ",
                                   under_ddp ? "DDP" : "FSDP",
                                   " already holds them as one parameter; give '", name,
                                   "' its own Parameter before wrapping"));
  }

  Weight& apart = *owned_.emplace_back(std::make_unique<Weight>(tied));
  weights_.push_back(&apart);
  // A copy that shares memory is given its own in `materialize`.
  apart.tensor = is_shared ? tensor_like(held, local_tensor(held)) : held;
  apart.twin = nullptr;
  std::erase_if(apart.slots, std::not_fn(leaves));
  std::erase_if(tied.slots, leaves);
  tied.tensor = tied.slots.front().held();
  for (Weight* weight : {&tied, &apart}) {
    weight->had_values = !local_tensor(weight->tensor).is_meta();
    std::erase_if(weight->fsdp_params, [&](const py::object& fsdp_param) {
      const py::object info = fsdp_param.attr("_module_info");
      return held.is(py::object(info.attr("module").attr(info.attr("param_name")))) !=
             (weight == &apart);
    });
  }
  for (const Slot& slot : apart.slots) {
    by_name_[slot.name] = &apart;
    for (const std::string& alias : slot.aliases) by_name_[alias] = &apart;
    untied_names_.push_back(slot.base_name);
  }
  return &apart;
}

// FSDP would raise only in the first forward pass, and name no parameter.
void ModelState::check_fsdp_dtypes() const {
  std::unordered_map<PyObject*, const Weight*> trained;
  for (const Weight* weight : weights_) {
    for (const py::object& fsdp_param : weight->fsdp_params) {
      if (is_trained(*weight)) trained[fsdp_param.ptr()] = weight;
    }
  }
  for (const py::object& group : fsdp_groups_) {
    const Weight *narrow = nullptr, *wide = nullptr;
    for (const py::handle fsdp_param : group.attr("fsdp_params")) {
      const auto found = trained.find(fsdp_param.ptr());
      if (found == trained.end()) continue;
      if (narrow == nullptr) narrow = found->second;
      if (found->second->dtype != narrow->dtype) wide = found->second;
    }
    if (wide == nullptr) continue;
    if (at::elementSize(wide->dtype) < at::elementSize(narrow->dtype)) std::swap(narrow, wide);
    raise(PyExc_ValueError,
          c10::str("WeightLoader: FSDP needs one dtype among the trained parameters of a group, "
                   "but '",
                   wide->name(), "' must be ", printable(py::cast(wide->dtype)), " and '",
                   narrow->name(), "' ", printable(py::cast(narrow->dtype)),
                   "; call fully_shard on the module of one of them first, or freeze one, or load "
                   "with dtype=torch.float32 and shard with a MixedPrecisionPolicy"));
  }
}

void ModelState::check_wrappers(at::Device device) const {
  check_fsdp_dtypes();
  for (const Weight* weight : weights_) {
    if (weight->twin != nullptr && !weight->twin->slots.empty() && is_trained(*weight)) {
      raise(PyExc_ValueError,
            c10::str("WeightLoader: the config ties '", weight->name(), "' to '",
                     weight->twin->name(),
                     "', but they are sharded differently and would drift apart in training; "
                     "shard them alike, or freeze both"));
    }
    // DDP hooks each trained parameter's gradient accumulator, which a new dtype or device
    // replaces.
    bool reduced_by_ddp = false;
    for (const Slot& slot : weight->slots) {
      if (!nodes_[slot.node].under_ddp || !truthy(slot.held().attr("requires_grad"))) continue;
      reduced_by_ddp = true;
      if (slot.held().is(weight->tensor)) continue;
      raise(PyExc_ValueError,
            c10::str("WeightLoader: cannot tie '", slot.name, "' to '", weight->name(),
                     "' under DistributedDataParallel; load before wrapping"));
    }
    // FSDP records the dtype, and sizes its buffers, on first use.
    const bool fsdp_has_run =
        !weight->fsdp_params.empty() && py::hasattr(weight->fsdp_params.front(), "orig_dtype");
    if (!reduced_by_ddp && !fsdp_has_run) continue;

    const at::Tensor old = local_tensor(weight->tensor);
    const at::TensorOptions options = target_options(*weight, device);
    const bool moves = old.device() != options.device();
    if (!moves && old.dtype() == options.dtype()) continue;
    const std::string keyword = moves
                                    ? "device='" + old.device().str() + "'"
                                    : "dtype=" + std::string(py::str(weight->tensor.attr("dtype")));
    raise(PyExc_ValueError,
          c10::str("WeightLoader: cannot change the ", moves ? "device" : "dtype", " of '",
                   weight->name(), "' ",
                   reduced_by_ddp ? "under DistributedDataParallel; load before wrapping"
                                  : "once FSDP has run; load before the first forward pass",
                   ", or pass ", keyword));
  }
}

void ModelState::materialize(at::Device device) const {
  std::unordered_set<const void*> reused;
  for (Weight* weight : weights_) {
    at::Tensor old = local_tensor(weight->tensor);
    const at::TensorOptions options = target_options(*weight, device);
    // Such as channels_last. FSDP needs its shards contiguous.
    const bool keeps_strides = weight->fsdp_params.empty() && old.layout() == at::kStrided &&
                               old.is_non_overlapping_and_dense();
    const int64_t elements = old.numel();
    const int64_t padded = padded_elements(*weight, old);
    if (old.layout() != at::kStrided) {
      if (!old.is_meta()) replace_memory(*weight, old.to(options.layout(old.layout())));
    } else if (old.device() != options.device() || old.dtype() != options.dtype() ||
               !(has_room(old, padded) || (keeps_strides && !old.is_contiguous())) ||
               !reused.insert(old.const_data_ptr()).second) {
      const at::Tensor flat =
          at::empty({padded}, options.pinned_memory(fsdp_flag(*weight, "pin_memory")));
      if (flat.is_cpu()) prefer_huge_pages(flat.data_ptr(), flat.nbytes());
      if (padded > elements) flat.narrow(0, elements, padded - elements).zero_();
      const at::Tensor local = (keeps_strides ? flat.as_strided(old.sizes(), old.strides())
                                              : flat.narrow(0, 0, elements).view(old.sizes()))
                                   .variable_data();
      if (!old.is_meta()) local.copy_(old);
      old.reset();
      replace_memory(*weight, local);
    }
    install(*weight);
  }
  // transformers' record of the ties that were made.
  for (const std::string& name : untied_names_) {
    for (const ModuleNode& node : nodes_) {
      if (!name.starts_with(node.base_prefix)) continue;
      const py::object record = node.module.attr("__dict__").attr("get")("all_tied_weights_keys");
      if (!record.is_none()) record.attr("pop")(name.substr(node.base_prefix.size()), py::none());
    }
  }
}

py::type unsharded_class(const py::handle& module) {
  py::type type = py::type::of(module);
  const py::tuple bases = type.attr("__bases__");
  if (bases.size() != 2 || !py::hasattr(bases[0], "_get_fsdp_state")) return type;
  return bases[1].cast<py::type>();
}

void install(const Weight& weight) {
  for (const Slot& slot : weight.slots) slot.registry[slot.attribute] = weight.tensor;
  if (weight.fsdp_params.empty()) return;
  // Left to itself FSDP pads a copy for each FSDPParam, and all but one of a tie's go stale.
  const at::Tensor local = local_tensor(weight.tensor);
  const int64_t padded = padded_elements(weight, local);
  for (const py::object& fsdp_param : weight.fsdp_params) {
    fsdp_param.attr("sharded_param") = weight.tensor;
    if (has_room(local, padded)) {
      fsdp_param.attr("_sharded_param_data") = local.as_strided({padded}, {1});
    }
    fsdp_param.attr("reset_sharded_param")();
  }
}

at::Tensor local_tensor(const py::handle& tensor) {
  const py::object local = is_dtensor(tensor) ? py::object(tensor.attr("_local_tensor"))
                                              : py::reinterpret_borrow<py::object>(tensor);
  return THPVariable_Unpack(local.ptr()).variable_data();
}

std::optional<Shard> local_shard(const py::handle& tensor, const std::string& name) {
  const std::vector<int64_t> shape = THPVariable_Unpack(tensor.ptr()).sizes().vec();
  if (!is_dtensor(tensor)) return Shard(shape);
  const py::object mesh = tensor.attr("device_mesh");
  const py::object coordinate = mesh.attr("get_coordinate")();
  if (coordinate.is_none()) return std::nullopt;

  std::vector<MeshAxis> axes;
  for (const py::handle placement : tensor.attr("placements")) {
    const py::int_ index(axes.size());
    MeshAxis axis{mesh.attr("size")(index).cast<int64_t>(), coordinate[index].cast<int64_t>()};
    if (py::hasattr(placement, "dim")) {
      axis.dim = at::maybe_wrap_dim(placement.attr("dim").cast<int64_t>(), std::ssize(shape));
      axis.split_factor = py::getattr(placement, "split_factor", py::int_(1)).cast<int64_t>();
    } else if (!truthy(placement.attr("is_replicate")())) {
      raise(PyExc_ValueError,
            c10::str("WeightLoader: '", name, "' must be sharded or replicated, got ",
                     std::string(py::repr(placement))));
    }
    axes.push_back(axis);
  }
  Shard shard(shape, axes);
  const at::Tensor local = local_tensor(tensor);
  if (local.sizes() != shard.local_shape() && local.numel() + shard.local_elements() > 0) {
    raise(PyExc_ValueError,
          c10::str("WeightLoader: the placements of '", name, "' give this rank a shard of ",
                   shape_text(shard.local_shape()), ", but it holds ", shape_text(local.sizes())));
  }
  return shard;
}

void copy_to_shard(const at::Tensor& whole, const Shard& shard, const at::Tensor& local) {
  if (local.numel() == 0) return;
  for_each_box(whole, shard, local, 0,
               [](const at::Tensor& box, const at::Tensor& part) { part.copy_(box); });
}

void copy_from_shard(const at::Tensor& whole, const Shard& shard, const at::Tensor& local) {
  if (local.numel() == 0) return;
  for_each_box(whole, shard, local, 0,
               [](const at::Tensor& box, const at::Tensor& part) { box.copy_(part); });
}

std::string shape_text(at::IntArrayRef shape) {
  return "(" + c10::Join(", ", shape) + (shape.size() == 1 ? ",)" : ")");
}

std::string names_text(const std::vector<std::string>& names) {
  constexpr size_t kShown = 20;
  if (names.size() <= kShown) return c10::Join(", ", names);
  return c10::str(c10::Join(", ", at::ArrayRef<std::string>(names.data(), kShown)), " and ",
                  names.size() - kShown, " more");
}

}  // namespace assay::python
