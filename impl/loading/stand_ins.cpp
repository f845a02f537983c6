#include "assay/loading/stand_ins.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>

namespace assay::python {
namespace {

bool reads_metadata(const py::object& function) {
  if (!py::getattr(function, "__name__", py::none()).equal(py::str("__get__"))) return false;
  const py::object property = py::getattr(function.attr("__self__"), "__name__", py::none());
  return py::make_tuple("shape", "ndim", "dtype", "device", "is_meta", "requires_grad", "grad_fn")
      .contains(property);
}

}  // namespace

StandIns::StandIns(const ModelState& state)
    : state_(state), nodes_(state.nodes()), slots_at_(nodes_.size()) {
  for (Weight* weight : state.weights()) {
    for (const Slot& slot : weight->slots) slots_at_[slot.node].emplace_back(weight, &slot);
    by_tensor_[weight->tensor.ptr()] = weight;
    keep_alive_.append(weight->tensor);
    if (weight->twin != nullptr && !weight->twin->slots.empty()) {
      equals_[weight].push_back(weight->twin);
    }
    if (const Weight* original = state.original_of(*weight)) equals_[original].push_back(weight);
  }
  const py::cpp_function handler(
      [this](const py::object& /*mode*/, const py::object& function, const py::object& /*types*/,
             const py::object& args,
             const py::object& kwargs) { return call(function, args, kwargs); },
      "mode"_a, "func"_a, "types"_a, "args"_a = py::tuple(), "kwargs"_a = py::none());
  mode_ = import("torch.overrides").attr("TorchFunctionMode")();
  // Torch insists on a method that is bound to the mode.
  mode_.attr("__torch_function__") = import("types").attr("MethodType")(handler, mode_);

  // The mode does not see this method, so a write through it would go unnoticed and be overwritten.
  for (const Weight* weight : state.weights()) {
    if (!weight->is_dtensor) continue;
    weight->tensor.attr("__dict__")["to_local"] = py::cpp_function(
        [this, weight](const py::kwargs& /*unused*/) { return substitute(weight->tensor); });
  }
}

StandIns::~StandIns() {
  for (const Weight* weight : state_.weights()) {
    if (weight->is_dtensor && PyObject_DelAttrString(weight->tensor.ptr(), "to_local") != 0) {
      PyErr_WriteUnraisable(weight->tensor.ptr());
    }
  }
}

void StandIns::run(int64_t node, const std::function<void()>& initializer) {
  node_ = node;
  const at::NoGradGuard no_grad;
  const py::object exit = mode_.attr("__exit__");
  mode_.attr("__enter__")();
  try {
    initializer();
  } catch (...) {
    exit(py::none(), py::none(), py::none());
    put_back(node);
    throw;
  }
  exit(py::none(), py::none(), py::none());
  const Assigned assigned = put_back(node);
  for (const auto& [weight, stand_in] : live_) keep(*weight, local_tensor(stand_in));
  live_.clear();
  for (const auto& [weight, tensor] : assigned) {
    const at::Tensor whole =
        local_tensor(is_dtensor(tensor) ? tensor.attr("full_tensor")() : tensor);
    if (!whole.is_meta() || is_dry_run) keep(*weight, whole);
  }
}

// An initialiser may assign a new Parameter rather than write to the old one, which would lose
// loaded values, ties and sharding. This undoes that at and below `top`, and returns the new
// tensors of the wanted weights.
StandIns::Assigned StandIns::put_back(int64_t top) {
  Assigned assigned;
  const int64_t first = std::max<int64_t>(top, 0);
  for (int64_t index = first; index < std::ssize(nodes_); ++index) {
    const ModuleNode& node = nodes_[index];
    if (index > first && node.parent < first) break;
    if (index > first && restores_modules) {
      nodes_[node.parent].module.attr("_modules")[py::str(node.name)] = node.module;
    }
    for (const auto& [weight, slot] : slots_at_[index]) {
      const py::object held = slot->held();
      if (held.is(weight->tensor) || given_up_.contains(slot)) continue;
      if (wanted.contains(weight)) {
        // It was removed, or tied to another of the model's tensors.
        const bool is_gone = held.is_none() || by_tensor_.contains(held.ptr());
        if (is_gone && !is_dry_run) {
          given_up_.insert(slot);
          continue;
        }
        if (!held.is_none()) assigned.emplace_back(weight, held);
      }
      slot->registry[slot->attribute] = weight->tensor;
    }
  }
  return assigned;
}

py::object StandIns::call(const py::object& function, const py::object& args,
                          const py::object& kwargs) {
  if (reads_metadata(function)) return function(*args);
  const py::object positional = substitute(args);
  py::dict keywords;
  if (!kwargs.is_none()) {
    for (const auto [name, value] : py::dict(kwargs)) keywords[name] = substitute(value);
  }
  return function(*positional, **keywords);
}

py::object StandIns::substitute(const py::handle& value) {
  if (PyTuple_CheckExact(value.ptr()) || PyList_CheckExact(value.ptr())) {
    py::list items;
    for (const py::handle item : value) items.append(substitute(item));
    return py::type::handle_of(value)(items);
  }
  const auto found = by_tensor_.find(value.ptr());
  if (found == by_tensor_.end()) return py::reinterpret_borrow<py::object>(value);
  const Weight* weight = found->second;
  if (!live_.contains(weight)) {
    retire_idle();
    live_[weight] = py::cast(make(*weight));
  }
  return live_[weight];
}

// NaN marks what no initialiser has written.
at::Tensor StandIns::make(const Weight& weight) const {
  const at::Tensor local = local_tensor(weight.tensor);
  const bool is_unset = unset.contains(&weight);
  at::TensorOptions options = local.options();
  if (is_dry_run) options = options.device(is_unset ? at::kCPU : at::kMeta);
  if (is_unset && local.is_floating_point()) {
    return at::full(weight.shape, std::numeric_limits<double>::quiet_NaN(), options);
  }
  const at::Tensor whole = at::zeros(weight.shape, options);
  if (is_dry_run || (is_unset && !weight.had_values)) return whole;
  if (const auto shard = local_shard(weight.tensor, weight.name())) {
    copy_from_shard(whole, *shard, local);
  }
  return whole;
}

void StandIns::retire_idle() {
  std::erase_if(live_, [&](const auto& entry) {
    const auto& [weight, stand_in] = entry;
    const at::Tensor& whole = THPVariable_Unpack(stand_in.ptr());
    if (stand_in.ref_count() > 1 || whole.storage().use_count() > 1) return false;
    return keep(*weight, whole) || whole.isnan().all().template item<bool>();
  });
}

// False if the stand-in has yet to be written in full.
bool StandIns::keep(const Weight& weight, const at::Tensor& whole) {
  const auto owns = [&](const Slot& slot) { return slot.node == node_; };
  const bool borrowed = !owns(weight.slots.front()) && std::ranges::any_of(weight.slots, owns);
  if (!wanted.contains(&weight) || borrowed || wanted.contains(state_.original_of(weight)))
    return true;
  if (unset.contains(&weight) && !whole.is_meta() && whole.isnan().any().item<bool>()) return false;
  if (whole.sizes() != weight.shape) {
    raise(PyExc_ValueError,
          c10::str("WeightLoader: an initialiser gave '", weight.name(), "' the shape ",
                   shape_text(whole.sizes()), " in place of ", shape_text(weight.shape)));
  }
  std::vector<const Weight*> targets = equals_[&weight];
  targets.push_back(&weight);
  for (const Weight* target : targets) {
    if (!wanted.contains(target)) continue;
    unset.erase(target);
    if (is_dry_run) continue;
    if (const auto shard = local_shard(target->tensor, target->name())) {
      copy_to_shard(whole, *shard, local_tensor(target->tensor));
    }
  }
  return true;
}

}  // namespace assay::python
