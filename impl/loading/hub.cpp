#include "assay/loading/hub.h"

namespace assay::python {
namespace {

// A pipeline stage may hold layers and no model, but the layers hold the config too.
py::object config_named(const py::object& name, const ModelState& state) {
  for (const ModuleNode& node : state.nodes()) {
    py::object config = node.module.attr("__dict__").attr("get")("config");
    if (py::getattr(config, "name_or_path", py::none()).equal(name)) return config;
  }
  return py::none();
}

bool is_hub_name(const py::object& name) {
  try {
    import("huggingface_hub.utils").attr("validate_repo_id")(name);
    return true;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    return false;
  }
}

}  // namespace

std::filesystem::path checkpoint_folder(const py::object& weights_path, const ModelState& state,
                                        const NamedFiles& named) {
  std::filesystem::path local = to_path(weights_path);
  if (!py::isinstance<py::str>(weights_path) || exists(local)) return local;
  const py::object config = config_named(weights_path, state);
  if (config.is_none() || !is_hub_name(weights_path)) return local;

  const py::module_ hub = import("transformers.utils.hub");
  py::object revision = py::getattr(config, "_commit_hash", py::none());
  const auto fetch = [&](const std::string& name) {
    return hub.attr("cached_file")(weights_path, name, "revision"_a = revision,
                                   "_raise_exceptions_for_missing_entries"_a = false);
  };
  std::vector<std::string> names(kUsualNames.begin(), kUsualNames.end());
  if (named.weights) names = {*named.weights};
  for (const std::string& name : names) {
    const py::object found = fetch(name);
    if (found.is_none()) continue;
    std::filesystem::path folder = to_path(found);
    for ([[maybe_unused]] const auto& part : std::filesystem::path(name)) {
      folder = folder.parent_path();
    }
    revision = to_str(folder.filename());  // The commit, so that all files are of the same one.

    py::list shards;
    for (const auto& path : choose_files(folder, {name, {}}).paths) {
      shards.append(to_str(path.lexically_relative(folder)));
    }
    hub.attr("cached_files")(weights_path, shards, "revision"_a = revision);
    for (const std::string& extra : named.extra) fetch(extra);
    for (const char* other : {"generation_config.json", "adapter_config.json"}) fetch(other);
    return folder;
  }
  raise(PyExc_FileNotFoundError, c10::str("WeightLoader: No weight files found in ", local.string(),
                                          " on the Hub; it needs one of ", c10::Join(", ", names)));
}

}  // namespace assay::python
