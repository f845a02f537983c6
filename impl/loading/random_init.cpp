#include "assay/loading/random_init.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>
#include <unordered_set>

namespace assay::python {
namespace {

// Initialisers are written for whole tensors: they zero a padding row, or set a weight along with
// its bias. So they run under a TorchFunctionMode that hands them a whole, plain stand-in for each
// of the model's tensors. This rank's shard of it is kept if the tensor is wanted, and no more than
// the stand-ins in use are alive at a time.
class StandIns {
 public:
  explicit StandIns(const ModelState& state) : nodes_(state.nodes()), slots_at_(nodes_.size()) {
    for (Weight* weight : state.weights()) {
      for (const Slot& slot : weight->slots) slots_at_[slot.node].emplace_back(weight, &slot);
      by_tensor_[weight->tensor.ptr()] = weight;
      keep_alive_.append(weight->tensor);
    }
    const py::cpp_function handler(
        [this](const py::object& /*mode*/, const py::object& function, const py::object& /*types*/,
               const py::object& args,
               const py::object& kwargs) { return call(function, args, kwargs); },
        "mode"_a, "func"_a, "types"_a, "args"_a = py::tuple(), "kwargs"_a = py::none());
    mode_ = import("torch.overrides").attr("TorchFunctionMode")();
    // Torch insists on a method that is bound to the mode.
    mode_.attr("__torch_function__") = import("types").attr("MethodType")(handler, mode_);
  }
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;

  std::unordered_set<const Weight*> wanted;
  std::unordered_set<const Weight*> unset;  // Wanted, and not yet given values in full.
  bool restores_modules = false;            // Set when the modules hold loaded values.

  // A tied tensor takes values from its source alone, so `node` is the module being initialised.
  void run(int64_t node, const std::function<void()>& initializer) {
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
      if (!whole.is_meta()) keep(*weight, whole);
    }
  }

 private:
  using Assigned = std::vector<std::pair<const Weight*, py::object>>;

  // An initialiser may assign a new Parameter rather than write to the old one, which would lose
  // loaded values, ties and sharding. This undoes that at and below `top`, and returns the new
  // tensors of the wanted weights.
  Assigned put_back(int64_t top) {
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
          if (held.is_none() || by_tensor_.contains(held.ptr())) {
            given_up_.insert(slot);
            continue;
          }
          assigned.emplace_back(weight, held);
        }
        slot->registry[slot->attribute] = weight->tensor;
      }
    }
    return assigned;
  }

  py::object call(const py::object& function, const py::object& args, const py::object& kwargs) {
    if (reads_metadata(function)) return function(*args);
    const py::object positional = substitute(args);
    py::dict keywords;
    if (!kwargs.is_none()) {
      for (const auto [name, value] : py::dict(kwargs)) keywords[name] = substitute(value);
    }
    return function(*positional, **keywords);
  }

  static bool reads_metadata(const py::object& function) {
    if (!py::getattr(function, "__name__", py::none()).equal(py::str("__get__"))) return false;
    const py::object property = py::getattr(function.attr("__self__"), "__name__", py::none());
    return py::make_tuple("shape", "ndim", "dtype", "device", "is_meta", "requires_grad", "grad_fn")
        .contains(property);
  }

  py::object substitute(const py::handle& value) {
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
  at::Tensor make(const Weight& weight) const {
    const at::Tensor local = local_tensor(weight.tensor);
    const bool is_unset = unset.contains(&weight);
    if (is_unset && local.is_floating_point()) {
      return at::full(weight.shape, std::numeric_limits<double>::quiet_NaN(), local.options());
    }
    const at::Tensor whole = at::zeros(weight.shape, local.options());
    if (is_unset && !weight.had_values) return whole;
    if (const auto shard = local_shard(weight.tensor, weight.name())) {
      copy_from_shard(whole, *shard, local);
    }
    return whole;
  }

  void retire_idle() {
    std::erase_if(live_, [&](const auto& entry) {
      const auto& [weight, stand_in] = entry;
      const at::Tensor& whole = THPVariable_Unpack(stand_in.ptr());
      if (stand_in.ref_count() > 1 || whole.storage().use_count() > 1) return false;
      return keep(*weight, whole) || whole.isnan().all().template item<bool>();
    });
  }

  // False if the stand-in has yet to be written in full.
  bool keep(const Weight& weight, const at::Tensor& whole) {
    const auto owns = [&](const Slot& slot) { return slot.node == node_; };
    const bool borrowed = !owns(weight.slots.front()) && std::ranges::any_of(weight.slots, owns);
    if (!wanted.contains(&weight) || borrowed) return true;
    if (unset.contains(&weight) && whole.isnan().any().item<bool>()) return false;
    if (whole.sizes() != weight.shape) {
      raise(PyExc_ValueError,
            c10::str("WeightLoader: an initialiser gave '", weight.name(), "' the shape ",
                     shape_text(whole.sizes()), " in place of ", shape_text(weight.shape)));
    }
    for (const Weight* target : {&weight, static_cast<const Weight*>(weight.twin)}) {
      if (target != &weight && (!wanted.contains(target) || target->slots.empty())) continue;
      if (const auto shard = local_shard(target->tensor, target->name())) {
        copy_to_shard(whole, *shard, local_tensor(target->tensor));
      }
      unset.erase(target);
    }
    return true;
  }

  const std::vector<ModuleNode>& nodes_;
  std::vector<std::vector<std::pair<const Weight*, const Slot*>>> slots_at_;
  std::unordered_set<const Slot*> given_up_;
  std::unordered_map<PyObject*, Weight*> by_tensor_;
  py::list keep_alive_;
  std::unordered_map<const Weight*, py::object> live_;
  py::object mode_;
  int64_t node_ = -1;
};

// Children before their parent, as in Module.apply, and a shared module once.
std::vector<int64_t> children_first(const std::vector<ModuleNode>& nodes) {
  std::vector<int64_t> order, open;
  std::unordered_set<PyObject*> seen;
  const auto close_until = [&](int64_t parent) {
    for (; !open.empty() && open.back() != parent; open.pop_back()) {
      if (seen.insert(nodes[open.back()].module.ptr()).second) order.push_back(open.back());
    }
  };
  for (int64_t node = 0; node < std::ssize(nodes); ++node) {
    close_until(nodes[node].parent);
    open.push_back(node);
  }
  close_until(-1);
  return order;
}

// The modules that own an unset tensor, and those above them, which may set it too.
std::vector<bool> above_unset(const ModelState& state, const StandIns& stand_ins) {
  std::vector<bool> marked(state.nodes().size());
  for (const Weight* weight : stand_ins.unset) {
    for (int64_t node = weight->slots.front().node; node >= 0 && !marked[node];
         node = state.nodes()[node].parent) {
      marked[node] = true;
    }
  }
  return marked;
}

bool accepts(const py::object& function, const py::tuple& args) {
  try {
    import("inspect").attr("signature")(function).attr("bind")(*args);
    return true;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return false;
  }
}

// PEFT's convention. It follows the model's own, which takes an adapter for an ordinary Linear.
void run_reset_lora(const ModelState& state, const std::vector<bool>& visited,
                    StandIns& stand_ins) {
  for (int64_t node = 0; node < std::ssize(visited); ++node) {
    const py::object& module = state.nodes()[node].module;
    if (!visited[node] || !class_has(module, "reset_lora_parameters")) continue;
    const py::object ranks = py::getattr(module, "r", py::none());
    if (!py::isinstance<py::dict>(ranks)) continue;
    for (const py::handle adapter : ranks) {
      stand_ins.run(node, [&] { module.attr("reset_lora_parameters")(adapter, true); });
    }
  }
}

// transformers' convention: the nearest `_init_weights(module)` at or above each module.
void run_init_weights(const ModelState& state, const std::vector<bool>& visited,
                      StandIns& stand_ins) {
  const std::vector<ModuleNode>& nodes = state.nodes();
  std::vector<py::object> nearest(nodes.size());
  for (size_t node = 0; node < nodes.size(); ++node) {
    const py::object& module = nodes[node].module;
    if (!visited[node]) continue;
    if (nodes[node].parent >= 0) nearest[node] = nearest[nodes[node].parent];
    if (!class_has(module, "_init_weights") && !module.attr("__dict__").contains("_init_weights")) {
      continue;
    }
    const py::object own = module.attr("_init_weights");
    if (accepts(own, py::make_tuple(module))) nearest[node] = own;
  }
  for (const int64_t node : children_first(nodes)) {
    if (!nearest[node]) continue;
    stand_ins.run(node, [&] { nearest[node](nodes[node].module); });
    const py::object owner = py::getattr(nearest[node], "__self__", py::none());
    if (class_has(owner, "_initialize_weights"))
      nodes[node].module.attr("_is_hf_initialized") = true;
  }
  run_reset_lora(state, visited, stand_ins);
}

// Torch's convention, for what is still unset.
void run_reset_parameters(const ModelState& state, StandIns& stand_ins) {
  stand_ins.wanted = stand_ins.unset;
  const std::vector<bool> visited = above_unset(state, stand_ins);
  for (const int64_t node : children_first(state.nodes())) {
    const py::object& module = state.nodes()[node].module;
    for (const char* method : {"reset_parameters", "_reset_parameters", "_init_weights"}) {
      if (!visited[node] || !class_has(module, method)) continue;
      const py::object reset = module.attr(method);
      if (accepts(reset, py::tuple())) stand_ins.run(node, [&] { reset(); });
    }
  }
}

std::vector<std::string> set_defaults(const ModelState& state, StandIns& stand_ins) {
  stand_ins.run(-1, [] {});  // An initialiser may have assigned outside its own module.
  stand_ins.wanted = stand_ins.unset;
  std::vector<std::string> kept, guessed;
  for (const Weight* weight : state.weights()) {
    if (!stand_ins.unset.contains(weight)) continue;
    (weight->had_values ? kept : guessed).push_back(weight->name());
    if (weight->had_values) continue;
    const std::string last = py::str(weight->slots.front().attribute);
    const bool is_trained =
        weight->is_parameter && local_tensor(weight->tensor).is_floating_point();
    const bool is_gain = last == "weight" || last == "gamma" || last.ends_with("scale");
    stand_ins.run(weight->slots.front().node, [&] {
      if (is_trained && weight->shape.size() > 1) {
        weight->tensor.attr("normal_")(0.0, 0.02);
      } else {
        weight->tensor.attr("fill_")(is_trained && is_gain ? 1 : 0);
      }
    });
  }
  const std::string subject = "WeightLoader: the model has no initialiser for these, ";
  std::vector<std::string> warnings;
  if (!kept.empty()) warnings.push_back(subject + "which keep their values: " + names_text(kept));
  if (!guessed.empty())
    warnings.push_back(subject + "which get default values: " + names_text(guessed));
  return warnings;
}

void want(Weight& weight, bool is_unset, StandIns& stand_ins) {
  // transformers' initialisers skip a tensor that from_pretrained has marked.
  weight.tensor.attr("__dict__").attr("pop")("_is_hf_initialized", py::none());
  stand_ins.wanted.insert(&weight);
  if (is_unset) stand_ins.unset.insert(&weight);
}

}  // namespace

SharedRandomState::SharedRandomState(const ModelState& state) {
  const int ranks = world_size(default_group());
  if (ranks == 1) return;
  const py::module_ torch = import("torch");
  std::vector<py::object> owners{torch};
  std::string names;
  for (const Weight* weight : state.weights()) {
    names += weight->name() + shape_text(weight->shape);
    const at::Device device = local_tensor(weight->tensor).device();
    if (owners.size() == 1 && !device.is_cpu())
      owners.push_back(torch.attr("get_device_module")(device));
  }
  py::list mine;
  for (const py::object& owner : owners) mine.append(owner.attr("get_rng_state")());

  const py::int_ model(std::hash<std::string>()(names));
  const py::list gathered = py::list(py::make_tuple(py::none())) * py::int_(ranks);
  import("torch.distributed").attr("all_gather_object")(gathered, py::make_tuple(model, mine));
  for (const py::handle entry : gathered) {
    const auto [their_model, theirs] = entry.cast<std::pair<py::object, py::list>>();
    if (!their_model.equal(model) || theirs.size() != mine.size()) continue;
    for (size_t index = 0; index < owners.size(); ++index) {
      // Ranks that were in step stay in step, and the others get their own streams back.
      if (truthy(torch.attr("equal")(mine[index], theirs[index]))) continue;
      const py::object setter = owners[index].attr("set_rng_state");
      own_states_.emplace_back(setter, mine[index]);
      setter(theirs[index]);
    }
    return;
  }
}

SharedRandomState::~SharedRandomState() {
  for (const auto& [setter, own] : own_states_) {
    PyObject* result = PyObject_CallOneArg(setter.ptr(), own.ptr());
    if (result == nullptr) PyErr_WriteUnraisable(setter.ptr());
    Py_XDECREF(result);
  }
}

std::vector<std::string> initialize_weights(const ModelState& state,
                                            const std::vector<Weight*>& wanted) {
  if (wanted.empty()) return {};
  StandIns stand_ins(state);
  stand_ins.restores_modules = true;
  for (Weight* weight : wanted) want(*weight, true, stand_ins);
  run_init_weights(state, above_unset(state, stand_ins), stand_ins);
  run_reset_parameters(state, stand_ins);
  return set_defaults(state, stand_ins);
}

std::vector<std::string> initialize_model(const ModelState& state) {
  StandIns stand_ins(state);
  for (Weight* weight : state.weights()) {
    want(*weight, weight->is_parameter || !weight->had_values, stand_ins);
  }
  reset_hf_initialized_flag(state.root());
  // transformers' own init_weights is the walk below, but does not say which module it is at.
  const py::object custom = py::getattr(state.root(), "init_weights", py::none());
  if (custom.is_none() || py::getattr(custom, "__qualname__", py::none())
                              .equal(py::str("PreTrainedModel.init_weights"))) {
    run_init_weights(state, std::vector<bool>(state.nodes().size(), true), stand_ins);
  } else {
    stand_ins.run(-1, [&] { custom(); });
  }
  run_reset_parameters(state, stand_ins);
  return set_defaults(state, stand_ins);
}

}  // namespace assay::python
