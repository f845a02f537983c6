#include "assay/loading/checkpoint.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <fstream>
#include <set>

namespace assay::python {
namespace {

namespace fs = std::filesystem;

// What Trainer and Accelerate save beside the weights.
constexpr std::array kTrainingState{"training_args", "optimizer", "scheduler",    "scaler",
                                    "rng_state",     "sampler",   "random_states"};

[[noreturn]] void not_found(const std::string& message) {
  py::set_error(PyExc_FileNotFoundError, printable(message));
  throw py::error_already_set();
}

// Lexical, so that the symbolic links of the Hub's cache still work.
fs::path inside(const fs::path& folder, const std::string& name, const std::string& named_by) {
  const fs::path normal = fs::path(name).lexically_normal();
  if (name.empty() || name.find('\0') != std::string::npos || normal.is_absolute() ||
      *normal.begin() == "..") {
    throw CheckpointError(c10::str("WeightLoader: ", named_by, " must name files inside ",
                                   folder.string(), ", got '", name.c_str(), "'"));
  }
  return folder / normal;
}

CheckpointFiles read_index(const fs::path& folder, const fs::path& index) {
  const py::object bytes = import("pathlib").attr("Path")(to_str(index)).attr("read_bytes")();
  py::object parsed;
  try {
    parsed = import("json").attr("loads")(bytes);  // Given bytes, it skips a byte order mark.
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_ValueError) && !error.matches(PyExc_RecursionError)) throw;
    throw CheckpointError(c10::str("WeightLoader: ", index.string(),
                                   " is not JSON: ", std::string(py::str(error.value()))));
  }
  const auto malformed = [&] {
    return CheckpointError(c10::str("WeightLoader: ", index.string(),
                                    " needs a \"weight_map\" from keys to file names"));
  };
  if (!py::isinstance<py::dict>(parsed)) throw malformed();
  const py::object weight_map = parsed.attr("get")("weight_map");
  if (!py::isinstance<py::dict>(weight_map) || !truthy(weight_map)) throw malformed();

  CheckpointFiles files;
  std::set<std::string> paths;
  for (const auto [key, name] : py::dict(weight_map)) {
    if (!py::isinstance<py::str>(name)) throw malformed();
    const fs::path path = inside(folder, py::str(name), index.string());
    files.path_of_key.emplace(std::string(py::str(key)), path);
    paths.insert(path.string());
  }
  files.paths.assign(paths.begin(), paths.end());
  return files;
}

CheckpointFiles file_or_index(const fs::path& folder, const fs::path& path) {
  return path.extension() == ".json" ? read_index(folder, path) : CheckpointFiles{{path}, {}};
}

// With no index, names such as model-00001-of-00003 are all that shows a shard to be absent.
void require_all_shards(const std::vector<fs::path>& paths) {
  const py::object numbered = import("re").attr("compile")(R"((.*-)(\d{5})(-of-(\d{5})\.\w+))");
  std::map<std::string, std::pair<int, int>> found_and_declared;
  for (const fs::path& path : paths) {
    const py::object match = numbered.attr("fullmatch")(to_str(path));
    if (match.is_none()) continue;
    const auto group = [&](int index) { return printable(match.attr("group")(index)); };
    auto& [found, declared] = found_and_declared[group(1) + "*" + group(3)];
    ++found;
    declared = std::stoi(group(4));
  }
  for (const auto& [pattern, counts] : found_and_declared) {
    if (counts.first >= counts.second) continue;
    not_found(c10::str("WeightLoader: needs ", counts.second, " shards named ", pattern, ", found ",
                       counts.first));
  }
}

std::vector<fs::path> files_ending(const fs::path& folder, const std::string& extension) {
  std::vector<fs::path> paths;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder.empty() ? "." : folder)) {
    const std::string name = entry.path().filename().string();
    const auto starts_name = [&](const char* start) { return name.starts_with(start); };
    if (name.starts_with('.') || !name.ends_with(extension) || entry.is_directory()) continue;
    if (std::ranges::none_of(kTrainingState, starts_name)) paths.push_back(folder / name);
  }
  std::ranges::sort(paths);
  return paths;
}

std::string first_bytes(const fs::path& path) {
  const OpenFile readable(path);  // Says why, if it is not.
  std::string start(64, '\0');
  std::ifstream stream(path, std::ios::binary);
  start.resize(stream.read(start.data(), std::ssize(start)).gcount());
  return start;
}

std::map<std::string, CheckpointTensor> open_file(const fs::path& path,
                                                  std::map<std::string, py::object>& objects) {
  std::map<std::string, CheckpointTensor> tensors;
  if (path.extension() == ".safetensors") {
    for (auto& [key, stored] : open_safetensors(path).tensors) {
      tensors[key].stored = std::move(stored);
    }
    return tensors;
  }
  for (const py::handle item : load_pickle(path, true).attr("items")()) {
    const auto [name, value] = item.cast<std::pair<py::object, py::object>>();
    const std::string key = py::str(name);
    if (!THPVariable_Check(value.ptr())) {
      objects[key] = value;
      continue;
    }
    const auto tensor = value.cast<at::Tensor>();
    if (tensor.is_meta() || tensor.layout() != at::kStrided || tensor.is_quantized() ||
        tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
      throw CheckpointError(c10::str("WeightLoader: needs whole, dense tensors, but '", key,
                                     "' in ", path.string(),
                                     " is meta, sparse, quantized or distributed"));
    }
    tensors[key] = {{nullptr, 0, tensor.scalar_type(), tensor.sizes().vec()},
                    [mapped = tensor.detach()] { return mapped; }};
  }
  return tensors;
}

CheckpointFiles main_files(const fs::path& folder, const std::optional<std::string>& named) {
  if (!folder.empty() && !fs::is_directory(folder)) {
    not_found(c10::str("WeightLoader: No weight files found in ", folder.string(),
                       ", which is not a folder"));
  }
  if (named) return file_or_index(folder, inside(folder, *named, "config.transformers_weights"));
  for (const char* name : kUsualNames) {
    if (fs::is_regular_file(folder / name)) return file_or_index(folder, folder / name);
  }
  for (const char* extension : {".safetensors", ".bin", ".pt"}) {
    const std::vector<fs::path> paths = files_ending(folder, extension);
    if (paths.empty()) continue;
    require_all_shards(paths);
    return {paths, {}};
  }
  not_found(c10::str("WeightLoader: No weight files found in ", folder.string(),
                     "; it needs .safetensors, .bin or .pt"));
}

}  // namespace

fs::path to_path(const py::handle& path) {
  return import("os").attr("fsencode")(path).cast<std::string>();
}

py::str to_str(const fs::path& path) {
  return import("os").attr("fsdecode")(py::bytes(path.string()));
}

CheckpointFiles choose_files(const fs::path& folder, const NamedFiles& named) {
  CheckpointFiles files = main_files(folder, named.weights);
  for (const std::string& name : named.extra) {
    const fs::path path = inside(folder, name, "config.extra_files");
    if (fs::exists(path) && std::ranges::count(files.paths, path) == 0) files.paths.push_back(path);
  }
  return files;
}

py::object load_pickle(const fs::path& path, bool map_if_possible) {
  const std::string start = first_bytes(path);
  const std::string subject = "WeightLoader: " + path.string();
  if (start.starts_with("version https://git-lfs")) {
    throw CheckpointError(subject + " is a Git LFS pointer; run `git lfs pull` to get the weights");
  }
  py::object state;
  try {
    state = import("torch").attr("load")(to_str(path), "map_location"_a = "cpu",
                                         "weights_only"_a = true,
                                         "mmap"_a = map_if_possible && start.starts_with("PK"));
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    if (error.matches(import("pickle").attr("UnpicklingError"))) {
      const py::object type = error.type();
      py::raise_from(error, type.ptr(),
                     std::string(printable(subject + " cannot be loaded as weights only")).c_str());
      throw py::error_already_set();
    }
    throw CheckpointError(subject +
                          " is truncated or damaged: " + std::string(py::repr(error.value())));
  }
  if (!py::isinstance(state, import("collections.abc").attr("Mapping"))) {
    throw CheckpointError(
        c10::str(subject, " must hold a state dict, got ", Py_TYPE(state.ptr())->tp_name));
  }
  return state;
}

Checkpoint open_checkpoint(const fs::path& folder, const NamedFiles& named) {
  const CheckpointFiles files = choose_files(folder, named);
  Checkpoint checkpoint{folder, {}, {}};
  std::map<std::string, const fs::path*> found_in;
  std::map<std::string, fs::path> unseen = files.path_of_key;
  for (const fs::path& path : files.paths) {
    const auto see = [&](const std::string& key) {
      const auto listed = unseen.find(key);
      if (listed != unseen.end() && listed->second == path) unseen.erase(listed);
    };
    std::map<std::string, py::object> objects;
    for (auto& [key, tensor] : open_file(path, objects)) {
      see(key);
      if (const auto [earlier, is_new] = found_in.emplace(key, &path); !is_new) {
        const auto listed = files.path_of_key.find(key);
        if (listed == files.path_of_key.end()) {
          throw CheckpointError(c10::str("WeightLoader: '", key, "' is in both ",
                                         earlier->second->string(), " and ", path.string(),
                                         ", and no index says which to load"));
        }
        if (listed->second != path) continue;
      }
      checkpoint.tensors[key] = std::move(tensor);
    }
    for (const auto& entry : objects) see(entry.first);
    checkpoint.objects.merge(objects);
  }
  if (!unseen.empty()) {
    const auto& [key, path] = *unseen.begin();
    throw CheckpointError(c10::str(
        "WeightLoader: the index lists '", key, "' in ", path.string(), ", which lacks it",
        unseen.size() > 1 ? c10::str("; it is wrong about ", unseen.size(), " keys in all") : ""));
  }
  return checkpoint;
}

}  // namespace assay::python
