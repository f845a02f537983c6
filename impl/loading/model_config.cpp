#include "assay/loading/model_config.h"

namespace assay::python {
namespace {

constexpr const char* kAdoptedFrom = "_generation_config_path";

bool generates(const py::object& model) {
  return class_has(model, "adjust_generation_fn") && truthy(model.attr("can_generate")());
}

// The fields of the model's generation config that its constructor did not give their values.
py::dict edits_of(const py::object& model) {
  const py::object held = model.attr("generation_config");
  const py::type type = py::type::of(held);
  py::object constructed;
  try {
    constructed = type.attr("from_model_config")(model.attr("config"));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_NotImplementedError)) throw;
    constructed = type();
  }
  py::dict edits;
  for (const auto [field, value] : py::dict(held.attr("__dict__"))) {
    if (truthy(field.attr("startswith")("_")) || value.is_none()) continue;
    if (!py::getattr(constructed, field, py::none()).equal(value)) edits[field] = value;
  }
  return edits;
}

}  // namespace

NamedFiles files_named_by_config(const ModelState& state) {
  const py::object config = py::getattr(state.root(), "config", py::none());
  NamedFiles named;
  const py::object name = py::getattr(config, "transformers_weights", py::none());
  if (py::isinstance<py::str>(name)) named.weights = name.cast<std::string>();
  // The class's, so that a config.json cannot name more.
  named.extra = py::getattr(py::type::of(config), "extra_files", py::tuple())
                    .cast<std::vector<std::string>>();
  return named;
}

void check_plain_checkpoint(const ModelState& state, const std::filesystem::path& folder) {
  const py::object& model = state.root();
  if (!class_has(model, "get_expanded_tied_weights_keys")) return;
  const std::string subject = "WeightLoader: the checkpoint in " + folder.string();
  if (exists(folder / "adapter_config.json")) {
    throw CheckpointError(subject +
                          " has a PEFT adapter; load the base model's folder, then give this one "
                          "to PeftModel.from_pretrained");
  }
  const py::object config = model.attr("config");
  for (const py::object& each : {config, config.attr("get_text_config")("decoder"_a = true)}) {
    if (!truthy(py::getattr(each, "quantization_config", py::none()))) continue;
    throw CheckpointError(subject +
                          " is quantised, by the model's config; use from_pretrained, or "
                          "dequantise it and delete config.quantization_config");
  }
}

py::object read_generation_config(const ModelState& state, const py::object& weights_path,
                                  const std::filesystem::path& folder) {
  const py::object& model = state.root();
  if (!generates(model) || py::getattr(model, kAdoptedFrom, py::none()).equal(weights_path)) {
    return py::none();
  }
  const py::object read = import("transformers").attr("GenerationConfig").attr("from_pretrained");
  py::object stored;
  if (exists(folder / "generation_config.json")) {
    stored = read(to_str(folder));
  } else if (exists(folder / "config.json")) {
    // Older checkpoints have these settings among the model's.
    stored =
        read(to_str(folder), "config_file_name"_a = "config.json", "_from_model_config"_a = true);
  } else {
    return py::none();
  }
  stored.attr("__dict__").attr("update")(edits_of(model));
  return stored;
}

void adopt_generation_config(const py::object& model, const py::object& weights_path,
                             const py::object& trust_remote_code) {
  if (!generates(model)) return;
  model.attr("adjust_generation_fn")(py::none(), false, py::none(), weights_path,
                                     "cache_dir"_a = py::none(), "force_download"_a = false,
                                     "proxies"_a = py::none(), "local_files_only"_a = false,
                                     "token"_a = py::none(), "revision"_a = "main",
                                     "subfolder"_a = "", "trust_remote_code"_a = trust_remote_code);
  model.attr(kAdoptedFrom) = weights_path;
}

void update_configs(const ModelState& state, at::ScalarType dtype,
                    const py::object& generation_config) {
  if (!generation_config.is_none()) state.root().attr("generation_config") = generation_config;
  for (int64_t node = 0; node < std::ssize(state.nodes()); ++node) {
    if (state.nodes()[node].pretrained != node) continue;
    const py::object config = state.nodes()[node].module.attr("config");
    config.attr("dtype") = dtype;
    for (const py::handle name : config.attr("sub_configs")) {
      const py::object part = py::getattr(config, name, py::none());
      if (!part.is_none()) part.attr("dtype") = dtype;
    }
  }
}

}  // namespace assay::python
