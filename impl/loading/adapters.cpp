#include "assay/loading/adapters.h"

#include <ATen/ATen.h>

#include <array>
#include <limits>
#include <map>
#include <set>

namespace assay::python {
namespace {

// The methods whose first values do not depend on the base model's.
struct Method {
  std::string_view type;
  const char* option;                      // The config's field that chooses the initialisation.
  std::array<std::string_view, 3> values;  // Those of its values that are supported.
  const char* reset = nullptr;             // The layer's method, which takes the adapter's name
  bool takes_option = false;               // and perhaps that value.
};

constexpr std::array kMethods{
    Method{
        "LORA", "init_lora_weights", {"True", "False", "gaussian"}, "reset_lora_parameters", true},
    Method{"ADALORA", "init_lora_weights", {"True"}, "reset_lora_parameters"},
    Method{"IA3", "init_ia3_weights", {"True"}, "reset_ia3_parameters"},
    Method{"LOHA", "init_weights", {"True"}, "reset_adapter_parameters"},
    Method{"LOKR", "init_weights", {"True"}, "reset_adapter_parameters"},
    Method{"PROMPT_TUNING", "prompt_tuning_init", {"RANDOM"}},
    Method{"PREFIX_TUNING", "init_weights", {"None"}},
    Method{"P_TUNING", "init_weights", {"None"}},
};

// One adapter of one layer, or a model's prompt encoder.
struct Adapter {
  int64_t node = 0;
  std::string name;

  auto operator<=>(const Adapter&) const = default;
};

struct Recipe {
  const Method* method = nullptr;
  py::object choice;
};

// Of a string, or of an enumeration's member.
std::string text_of(const py::object& value) { return py::str(py::getattr(value, "value", value)); }

// A name's part below its layer: 0 is the container, such as `lora_A`, and 1 the adapter.
std::string part_of(const ModelState& state, const Weight& weight, int index) {
  const ModuleNode& layer = state.nodes()[state.node_of(weight).adapter_of];
  std::string rest = weight.name().substr(layer.prefix.size());
  for (; index > 0; --index) rest.erase(0, rest.find('.') + 1);
  return rest.substr(0, rest.find('.'));
}

Adapter adapter_of(const ModelState& state, const Weight& weight) {
  return {state.node_of(weight).adapter_of, adapter_name(state, weight)};
}

bool is_magnitude(const ModelState& state, const Weight& weight) {
  return part_of(state, weight, 0) == "lora_magnitude_vector";
}

py::object config_of(const ModelState& state, const Adapter& adapter) {
  for (int64_t node = adapter.node; node >= 0; node = state.nodes()[node].parent) {
    const py::object configs = py::getattr(state.nodes()[node].module, "peft_config", py::none());
    if (py::isinstance<py::dict>(configs)) return configs.attr("get")(adapter.name);
  }
  return py::none();
}

[[noreturn]] void refuse(const ModelState& state, const Adapter& adapter, const std::string& what) {
  raise(PyExc_ValueError,
        c10::str("WeightLoader: cannot initialise '", state.nodes()[adapter.node].prefix, "*.",
                 adapter.name, "' as PEFT would for ", what,
                 "; load the base model first, then add the adapter"));
}

Recipe recipe_of(const ModelState& state, const Adapter& adapter) {
  const py::object& layer = state.nodes()[adapter.node].module;
  const py::object config = config_of(state, adapter);
  const std::string kind = Py_TYPE(layer.ptr())->tp_name;
  // Layers that were taken out of their model, as for a pipeline stage, have lost their config.
  if (config.is_none() && !class_has(layer, "reset_lora_parameters")) refuse(state, adapter, kind);
  const std::string type = !config.is_none()              ? text_of(config.attr("peft_type"))
                           : py::hasattr(layer, "lora_E") ? "ADALORA"
                                                          : "LORA";
  const auto method = std::ranges::find(kMethods, type, &Method::type);
  if (method == kMethods.end()) refuse(state, adapter, type);
  if (method->reset != nullptr && !class_has(layer, method->reset)) refuse(state, adapter, kind);

  const py::object choice =
      config.is_none() ? py::bool_(true) : py::getattr(config, method->option, py::none());
  if (std::ranges::count(method->values, text_of(choice)) == 0) {
    refuse(state, adapter, c10::str(method->option, "=", text_of(choice)));
  }
  if (truthy(py::getattr(config, "layer_replication", py::none()))) {
    refuse(state, adapter, "layer_replication");
  }
  // PeftModel.from_pretrained sets this, and a trained adapter must not become a fresh one.
  if (truthy(py::getattr(config, "inference_mode", py::none()))) {
    refuse(state, adapter, "inference_mode=True");
  }
  const py::object variants = layer.attr("__dict__").attr("get")("lora_variant", py::dict());
  if (variants.contains(adapter.name)) {
    const std::string variant = Py_TYPE(py::object(variants[py::str(adapter.name)]).ptr())->tp_name;
    if (!variant.starts_with("Dora") && !variant.starts_with("ALora")) {
      refuse(state, adapter, variant);
    }
  }
  return {&*method, choice};
}

// The parts that the default initialisers fill with one value, so that a new adapter does nothing.
std::optional<double> neutral_value(const std::string& container) {
  static const std::set<std::string> zeros{"lora_B",    "lora_embedding_A", "lora_E",
                                           "hada_w2_b", "lokr_w1",          "lokr_w1_a"};
  if (container == "ia3_l") return 1;
  return zeros.contains(container) ? std::optional(0.0) : std::nullopt;
}

// Whether an initialiser, and training after it, could have given a tensor its first values. Memory
// that was never written is all one value, or holds pointers and small integers, which are
// subnormal as floats.
bool could_be_initialised(const Weight& weight, std::optional<double> neutral) {
  constexpr double kLargest = 1e6;
  const at::Tensor values = local_tensor(weight.tensor).flatten().slice(0, 0, 4096).to(at::kFloat);
  const at::Tensor sizes = values.abs();
  const auto count = [](const at::Tensor& flags) { return flags.sum().item<int64_t>(); };
  if (count(sizes < kLargest) < values.numel()) return false;
  if (neutral == 0.0) return true;
  const int64_t zeros = count(sizes == 0);
  if (count(sizes < std::numeric_limits<float>::min()) > zeros) return false;
  if (weight.shape.size() < 2 || values.numel() == 1) return true;
  return 8 * (values.numel() - zeros) > values.numel() &&
         (neutral || count(values != values[0]) > 0);
}

bool has_floats(const Weight& weight) {
  if (!weight.is_parameter || !weight.had_values) return false;
  const at::Tensor values = local_tensor(weight.tensor);
  return values.is_floating_point() && values.numel() > 0;
}

// A working model has few odd tensors. After `to_empty` most are, even in memory that held a model.
bool has_unwritten_base(const ModelState& state) {
  int64_t all = 0, odd = 0;
  for (const Weight* weight : state.weights()) {
    if (state.is_adapter(*weight) || !has_floats(*weight)) continue;
    ++all;
    odd += !could_be_initialised(*weight, std::nullopt);
  }
  return 3 * odd > all;
}

bool has_writes(const Weight& weight) {
  const auto tensor = weight.tensor.cast<at::Tensor>();
  return !tensor.is_inference() && (tensor._version() > 0 || tensor.grad().defined());
}

enum class Written : uint8_t { kNo, kPerhaps, kYes };

// Tells an adapter's own values from those that `to_empty` leaves. Torch counts the writes to a
// tensor, but a copy or a shard of it starts at none again, so then its values must tell. One layer
// may look right by chance, or odd by design, so all the layers of the adapter are asked, and the
// base model too.
class WriteCheck {
 public:
  explicit WriteCheck(const ModelState& state) : state_(state) {}

  Written of(const Weight& weight) {
    if (!weight.had_values) return Written::kNo;
    if (has_writes(weight)) return Written::kYes;
    const auto [entry, is_new] = by_name_.try_emplace(adapter_name(state_, weight));
    if (is_new) entry->second = by_values(entry->first);
    return entry->second;
  }

 private:
  Written by_values(const std::string& name) const {
    int64_t for_it = 0, against = 0;
    for (const Weight* weight : state_.weights()) {
      if (!state_.is_adapter(*weight) || !has_floats(*weight) ||
          adapter_name(state_, *weight) != name || is_magnitude(state_, *weight)) {
        continue;
      }
      const std::optional<double> neutral = neutral_value(part_of(state_, *weight, 0));
      if (!could_be_initialised(*weight, neutral)) {
        ++against;
      } else if (neutral != 0.0) {
        ++for_it;
      }
    }
    if (for_it == 0 || for_it < against || has_unwritten_base(state_)) return Written::kNo;
    return against == 0 ? Written::kYes : Written::kPerhaps;
  }

  const ModelState& state_;
  std::map<std::string, Written> by_name_;
};

// One of `modules_to_save` starts as its original, and has been trained if it no longer is that.
bool is_trained_copy(const ModelState& state, const Weight& copy, WriteCheck& writes) {
  if (!copy.is_parameter || !copy.had_values) return false;
  const Weight& original = *state.original_of(copy);
  if (!original.had_values) return true;
  const auto was_written = [&](const Weight* weight) {
    return state.is_adapter(*weight) && writes.of(*weight) != Written::kNo;
  };
  if (!has_writes(copy) && std::ranges::none_of(state.weights(), was_written)) return false;
  const at::Tensor own = local_tensor(copy.tensor), other = local_tensor(original.tensor);
  return own.sizes() == other.sizes() && (own != other.to(own.device())).any().item<bool>();
}

[[noreturn]] void refuse_to_lose(const Weight& weight) {
  raise(PyExc_ValueError,
        c10::str("WeightLoader: would lose the trained values of '", weight.name(),
                 "', which the checkpoint lacks; load the base model first, then the adapter, or "
                 "leave a new adapter on the meta device"));
}

// Whether it has no neutral part, so that its values cannot show if it was trained.
bool starts_random(const Recipe& recipe) {
  return recipe.method->reset == nullptr || !truthy(recipe.choice);
}

// Of a weight that was written. Or may have been: one that starts at random gets here only if it
// could not be kept.
bool is_trained(const ModelState& state, const Recipe& recipe, const Weight& weight) {
  if (starts_random(recipe)) return weight.is_parameter;
  const std::string container = part_of(state, weight, 0);
  const std::optional<double> neutral = neutral_value(container);
  if (!neutral || (recipe.method->type == "ADALORA" && container != "lora_E")) return false;
  const at::Tensor values = local_tensor(weight.tensor);
  return values.isfinite().all().item<bool>() && values.ne(*neutral).any().item<bool>();
}

// PEFT moves a new adapter to its layer's device. So one that has values beside a layer on meta was
// given them since, as by load_state_dict(assign=True).
std::vector<bool> layers_on_meta(const ModelState& state) {
  std::vector<bool> on_meta(state.nodes().size());
  for (const Weight* weight : state.weights()) {
    if (weight->had_values || state.is_adapter(*weight)) continue;
    for (const Slot& slot : weight->slots) {
      for (int64_t node = slot.node; node >= 0; node = state.nodes()[node].parent) {
        on_meta[node] = true;
      }
    }
  }
  return on_meta;
}

std::map<Adapter, std::vector<Weight*>> by_adapter(const ModelState& state,
                                                   const std::vector<Weight*>& wanted) {
  std::map<Adapter, std::vector<Weight*>> adapters;
  for (Weight* weight : wanted) {
    if (state.is_adapter(*weight)) adapters[adapter_of(state, *weight)].push_back(weight);
  }
  if (adapters.empty()) return adapters;
  const std::vector<bool> on_meta = layers_on_meta(state);
  WriteCheck writes(state);
  const auto was_written = [&](const Weight* weight) {
    return writes.of(*weight) == Written::kYes;
  };
  std::erase_if(adapters, [&](const auto& entry) {
    const auto was_given = [](const Weight* weight) {
      return weight->is_parameter && weight->had_values;
    };
    if (!std::ranges::all_of(entry.second, was_given)) return false;
    if (on_meta[entry.first.node]) return true;
    // Random values are as good as new ones, and trained ones must stay. But DoRA's magnitudes
    // may be those of the weights that are being replaced.
    const auto is_derived = [&](const Weight* weight) { return is_magnitude(state, *weight); };
    return std::ranges::none_of(entry.second, is_derived) &&
           std::ranges::any_of(entry.second, was_written) &&
           starts_random(recipe_of(state, entry.first));
  });
  return adapters;
}

// What PEFT's `update_layer` sets itself, and no `reset_` method does.
void set_as_constructed(const ModelState& state, const Adapter& adapter, const Recipe& recipe,
                        const Weight& weight) {
  const std::string container = part_of(state, weight, 0);
  if (container == "ranknum") {
    const py::object ranks = state.nodes()[adapter.node].module.attr("r");
    weight.tensor.attr("fill_")(ranks[py::str(adapter.name)]);
  } else if (container.starts_with("lora_embedding_") && !truthy(recipe.choice)) {
    weight.tensor.attr("normal_")();
  }
}

py::object whole(const py::object& tensor) {
  if (!is_dtensor(tensor)) return tensor.attr("detach")();
  // FSDP may keep shards on the CPU, where its process group cannot gather them.
  const py::object device = tensor.attr("device_mesh").attr("device_type");
  return tensor.attr("detach")().attr("to")(device).attr("full_tensor")();
}

}  // namespace

std::string adapter_name(const ModelState& state, const Weight& weight) {
  return part_of(state, weight, 1);
}

void check_adapters(const ModelState& state, const std::vector<Weight*>& wanted) {
  for (int64_t node = 0; node < std::ssize(state.nodes()); ++node) {
    const ModuleNode& layer = state.nodes()[node];
    if (layer.adapter_of != node || !truthy(layer.module.attr("merged"))) continue;
    raise(PyExc_ValueError, c10::str("WeightLoader: cannot replace '", layer.base_prefix,
                                     "weight' while an adapter is merged into it; unmerge first"));
  }
  for (const auto& entry : by_adapter(state, wanted)) recipe_of(state, entry.first);
}

void check_none_is_trained(const ModelState& state, const std::vector<Weight*>& wanted,
                           const std::vector<Weight*>& copies) {
  WriteCheck writes(state);
  for (const auto& [adapter, weights] : by_adapter(state, wanted)) {
    const Recipe recipe = recipe_of(state, adapter);
    for (const Weight* weight : weights) {
      if (writes.of(*weight) != Written::kNo && is_trained(state, recipe, *weight))
        refuse_to_lose(*weight);
    }
  }
  for (const Weight* copy : copies) {
    if (is_trained_copy(state, *copy, writes)) refuse_to_lose(*copy);
  }
}

std::vector<Weight*> fresh_adapters(const ModelState& state, const std::vector<Weight*>& wanted) {
  std::vector<Weight*> fresh;
  for (const auto& entry : by_adapter(state, wanted)) {
    for (Weight* weight : entry.second) {
      if (!is_magnitude(state, *weight)) fresh.push_back(weight);
    }
  }
  return fresh;
}

bool reset_adapters(const ModelState& state, const std::vector<Weight*>& wanted,
                    StandIns& stand_ins) {
  const auto adapters = by_adapter(state, wanted);
  for (const auto& entry : adapters) {
    const Adapter& adapter = entry.first;
    const Recipe recipe = recipe_of(state, adapter);
    if (recipe.method->reset == nullptr) continue;
    const py::object reset = state.nodes()[adapter.node].module.attr(recipe.method->reset);
    stand_ins.run(adapter.node, [&] {
      recipe.method->takes_option ? reset(adapter.name, recipe.choice) : reset(adapter.name);
      for (const Weight* weight : entry.second) set_as_constructed(state, adapter, recipe, *weight);
    });
  }
  return !adapters.empty();
}

void derive_magnitudes(const ModelState& state, const std::vector<Weight*>& wanted) {
  const at::NoGradGuard no_grad;
  const py::module_ nn = import("torch.nn");
  for (const auto& [adapter, weights] : by_adapter(state, wanted)) {
    const auto found = std::ranges::find_if(
        weights, [&](const Weight* weight) { return is_magnitude(state, *weight); });
    if (found == weights.end()) continue;
    const Weight& magnitude = **found;
    const py::object& layer = state.nodes()[adapter.node].module;
    const py::str name(adapter.name);

    const py::object base = nn.attr("Module")();
    base.attr("weight") =
        nn.attr("Parameter")(whole(layer.attr("get_base_layer")().attr("weight")), false);
    // PEFT takes the norms in the layer's dtype, before it widens the adapter.
    const auto factor = [&](const char* of_layer, const char* of_embedding) {
      const py::object tensor = layer.attr(of_layer).contains(name)
                                    ? py::object(layer.attr(of_layer)[name].attr("weight"))
                                    : py::object(layer.attr(of_embedding)[name]);
      return whole(tensor).attr("to")(base.attr("weight"));
    };
    const py::object a = factor("lora_A", "lora_embedding_A");
    const py::object b = factor("lora_B", "lora_embedding_B");
    const py::object& held = state.node_of(magnitude).module;
    const py::object dora = unsharded_class(held)("fan_in_fan_out"_a = held.attr("fan_in_fan_out"));
    dora.attr("update_layer")("base_layer"_a = base, "lora_A"_a = a, "lora_B"_a = b,
                              "scaling"_a = layer.attr("scaling")[name]);
    if (const auto shard = local_shard(magnitude.tensor, magnitude.name())) {
      copy_to_shard(local_tensor(dora.attr("weight")), *shard, local_tensor(magnitude.tensor));
    }
  }
}

}  // namespace assay::python
