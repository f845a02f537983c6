#include "assay/loading/random_init.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_set>

#include "assay/loading/adapters.h"
#include "assay/loading/stand_ins.h"

namespace assay::python {
namespace {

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
    if (!nearest[node] || nodes[node].adapter_of >= 0) continue;
    stand_ins.run(node, [&] { nearest[node](nodes[node].module); });
    const py::object owner = py::getattr(nearest[node], "__self__", py::none());
    if (class_has(owner, "_initialize_weights") && !stand_ins.is_dry_run) {
      nodes[node].module.attr("_is_hf_initialized") = true;
    }
  }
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

[[noreturn]] void refuse_underived(const std::vector<std::string>& names) {
  raise(PyExc_ValueError,
        "WeightLoader: these buffers are on the meta device, are not saved in checkpoints, and "
        "have no initialiser: " +
            names_text(names) +
            "; build the model under init_empty_weights(), which leaves buffers their values");
}

std::vector<std::string> set_defaults(const ModelState& state, StandIns& stand_ins) {
  stand_ins.run(-1, [] {});  // An initialiser may have assigned outside its own module.
  stand_ins.wanted = stand_ins.unset;
  std::vector<std::string> kept, guessed;
  for (const Weight* weight : state.weights()) {
    if (!stand_ins.unset.contains(weight)) continue;
    if (!weight->is_persistent && !weight->had_values) {
      if (c10::multiply_integers(weight->shape) == 0) continue;
      refuse_underived({weight->name()});
    }
    if (stand_ins.wanted.contains(state.original_of(*weight))) continue;  // It is set with that.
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

// transformers' initialisers pass over these, which spares drawing values that nobody keeps.
// Returns the tensors' dictionaries that the mark is new in.
std::vector<py::dict> mark_unwanted(const ModelState& state, const StandIns& stand_ins) {
  std::vector<py::dict> marked;
  for (const Weight* weight : state.weights()) {
    const py::dict attributes = weight->tensor.attr("__dict__");
    if (stand_ins.wanted.contains(weight) || attributes.contains("_is_hf_initialized")) continue;
    attributes["_is_hf_initialized"] = true;
    marked.push_back(attributes);
  }
  return marked;
}

// The model's own `init_weights`, or None. transformers' is the walk of `run_init_weights`, but
// does not say which module it is at.
py::object custom_init_weights(const ModelState& state) {
  py::object custom = py::getattr(state.root(), "init_weights", py::none());
  const py::object name = py::getattr(custom, "__qualname__", py::none());
  return name.equal(py::str("PreTrainedModel.init_weights")) ? py::none() : custom;
}

void run_own_initializers(const ModelState& state, bool whole_model, StandIns& stand_ins) {
  if (!whole_model) {
    const std::vector<py::dict> marked = mark_unwanted(state, stand_ins);
    const auto unmark = c10::make_scope_exit([&] {
      for (const py::dict& attributes : marked) attributes.attr("pop")("_is_hf_initialized", false);
    });
    run_init_weights(state, above_unset(state, stand_ins), stand_ins);
  } else if (const py::object custom = custom_init_weights(state); !custom.is_none()) {
    stand_ins.run(-1, [&] { custom(); });
  } else {
    run_init_weights(state, std::vector<bool>(state.nodes().size(), true), stand_ins);
  }
}

// Adapters come last, since the model's initialisers would take them for ordinary layers.
std::vector<std::string> initialize(const ModelState& state, const std::vector<Weight*>& wanted,
                                    bool whole_model) {
  if (wanted.empty() && !whole_model) return {};
  StandIns stand_ins(state);
  stand_ins.restores_modules = !whole_model;
  for (Weight* weight : wanted) {
    const bool is_unset = weight->is_parameter || !weight->had_values || !whole_model;
    if (!state.is_adapter(*weight)) want(*weight, is_unset, stand_ins);
  }
  run_own_initializers(state, whole_model, stand_ins);
  // A buffer that these left alone is as its constructor made it.
  std::erase_if(stand_ins.unset,
                [](const Weight* weight) { return !weight->is_parameter && weight->had_values; });
  run_reset_parameters(state, stand_ins);

  for (Weight* weight : fresh_adapters(state, wanted)) want(*weight, true, stand_ins);
  stand_ins.wanted = stand_ins.unset;
  if (reset_adapters(state, wanted, stand_ins)) run_reset_parameters(state, stand_ins);
  return set_defaults(state, stand_ins);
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

void check_derived_buffers(const py::object& model, const std::vector<Weight*>& wanted,
                           bool whole_model) {
  std::vector<std::string> names;
  for (const Weight* weight : wanted) {
    const bool is_empty = c10::multiply_integers(weight->shape) == 0;
    if (!weight->is_persistent && !weight->had_values && !is_empty) names.push_back(weight->name());
  }
  if (names.empty()) return;
  // A survey of its own, since the declared ties are not made yet.
  const ModelState state(model, ModelState::Ties::kExisting);
  StandIns stand_ins(state);
  stand_ins.is_dry_run = stand_ins.restores_modules = true;
  for (const std::string& name : names) want(*state.find(name), true, stand_ins);
  try {
    run_own_initializers(state, whole_model, stand_ins);
    run_reset_parameters(state, stand_ins);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return;  // An initialiser needs real tensors, so only the real run can tell.
  }
  std::erase_if(
      names, [&](const std::string& name) { return !stand_ins.unset.contains(state.find(name)); });
  if (!names.empty()) refuse_underived(names);
}

std::vector<std::string> initialize_weights(const ModelState& state,
                                            const std::vector<Weight*>& wanted) {
  return initialize(state, wanted, false);
}

std::vector<std::string> initialize_model(const ModelState& state) {
  reset_hf_initialized_flag(state.root());
  return initialize(state, state.weights(), true);
}

}  // namespace assay::python
