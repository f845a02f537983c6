#include "assay/loading/dtypes.h"

#include <c10/util/ScopeExit.h>

namespace assay::python {
namespace {

using ByName = std::unordered_map<std::string, at::ScalarType>;

at::ScalarType held_dtype(const Weight& weight) {
  return THPVariable_Unpack(weight.tensor.ptr()).scalar_type();
}

// A constructor gives some tensors float32 whatever the model's dtype, and a model that was built
// in another dtype, or cast since, no longer shows which. So another is built, with no memory.
// Nothing if the class needs more than its config.
std::optional<ByName> dtypes_as_built(const py::object& model, at::ScalarType dtype) {
  const py::module_ initialization = import("transformers.initialization");
  const py::object contexts = import("contextlib").attr("ExitStack")();
  const auto leave = c10::make_scope_exit([&] { contexts.attr("close")(); });
  contexts.attr("enter_context")(import("torch").attr("device")("meta"));
  for (const char* context : {"no_init_weights", "meta_device_safe_creation_ops"}) {
    contexts.attr("enter_context")(initialization.attr(context)());
  }
  ByName dtypes;
  try {
    const py::object config = import("copy").attr("deepcopy")(model.attr("config"));
    const py::object built = unsharded_class(model).attr("_from_config")(config, "dtype"_a = dtype);
    for (const char* tensors : {"named_parameters", "named_buffers"}) {
      for (const py::handle item : built.attr(tensors)("remove_duplicate"_a = false)) {
        const auto [name, tensor] = item.cast<std::pair<std::string, at::Tensor>>();
        if (tensor.is_floating_point()) dtypes[name] = tensor.scalar_type();
      }
    }
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return std::nullopt;
  }
  return dtypes;
}

// transformers' `_keep_in_fp32_modules`, as patterns with their dtypes.
std::vector<std::pair<py::object, at::ScalarType>> kept_wide(const py::object& model,
                                                             at::ScalarType dtype) {
  std::vector<std::pair<py::object, at::ScalarType>> patterns;
  for (const auto [glob, kept] : py::dict(model.attr("_get_dtype_plan")(dtype))) {
    patterns.emplace_back(import("re").attr("compile")(glob.attr("replace")("*", ".*")),
                          kept.cast<at::ScalarType>());
  }
  return patterns;
}

}  // namespace

Dtypes::Dtypes(const ModelState& state, at::ScalarType asked) : state_(state), asked_(asked) {
  const auto is_other_float = [](const Weight* weight) {
    return at::isFloatingType(held_dtype(*weight)) && held_dtype(*weight) != at::kFloat;
  };
  if (asked == at::kFloat && std::ranges::none_of(state.weights(), is_other_float)) return;
  for (int64_t node = 0; node < std::ssize(state.nodes()); ++node) {
    if (state.nodes()[node].pretrained == node) follow(node);
  }
}

void Dtypes::follow(int64_t pretrained) {
  const ModuleNode& model = state_.nodes()[pretrained];
  const std::optional<ByName> built = dtypes_as_built(model.module, asked_);
  const bool was_built_so = py::cast(asked_).is(py::getattr(model.module.attr("config"), "dtype"));
  const auto patterns = kept_wide(model.module, asked_);
  for (const Weight* weight : state_.weights()) {
    for (const Slot& slot : weight->slots) {
      if (state_.nodes()[slot.node].pretrained != pretrained) continue;
      const std::string name = slot.base_name.substr(model.base_prefix.size());
      if (built && built->contains(name)) by_base_name_[slot.base_name] = built->at(name);
      if (!built && was_built_so) by_base_name_[slot.base_name] = held_dtype(*weight);
      for (const auto& [pattern, kept] : patterns) {
        if (weight->is_persistent && !pattern.attr("search")(name).is_none()) {
          by_base_name_[slot.base_name] = kept;
        }
      }
    }
  }
}

at::ScalarType Dtypes::choose(const Weight& weight) const {
  const at::ScalarType held = held_dtype(weight);
  if (!at::isFloatingType(held)) return held;
  const bool is_narrow = at::elementSize(asked_) < sizeof(float);
  // PEFT widens adapters, unless it was told not to.
  if (state_.is_adapter(weight)) return is_narrow && held != asked_ ? at::kFloat : asked_;
  const auto found = by_base_name_.find(weight.slots.front().base_name);
  if (found != by_base_name_.end()) return found->second;
  // Derived buffers, such as rotary frequencies, are ruined by 16 bits.
  return !weight.is_persistent && is_narrow ? held : asked_;
}

void Dtypes::assign() const {
  for (Weight* weight : state_.weights()) weight->dtype = choose(*weight);
}

}  // namespace assay::python
