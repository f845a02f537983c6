#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "assay/loading/bindings.h"
#include "assay/loading/safetensors.h"

// Which files of a folder are the checkpoint, and what they hold.
namespace assay::python {

// A tensor that is still in its safetensors file, or one that torch.load has mapped.
struct CheckpointTensor {
  StoredTensor stored;  // With no file if `mapped` is defined.
  at::Tensor mapped;
};

struct Checkpoint {
  std::filesystem::path folder;
  std::map<std::string, CheckpointTensor> tensors;
  std::vector<std::string> other_keys;  // Entries of a pickle that are not tensors.
};

struct CheckpointFiles {
  std::vector<std::filesystem::path> paths;
  std::map<std::string, std::filesystem::path> path_of_key;  // From the index, if there is one.
};

// From a str, bytes or os.PathLike.
std::filesystem::path to_path(const py::handle& path);
py::str to_str(const std::filesystem::path& path);

// `named` is the config's `transformers_weights`, which outranks the usual names.
CheckpointFiles choose_files(const std::filesystem::path& folder,
                             const std::optional<std::string>& named = {});

// The mapping in a .bin or .pt file.
py::object load_pickle(const std::filesystem::path& path, bool map_if_possible);

// Reads headers and no data, except from pickles too old to be mapped.
Checkpoint open_checkpoint(const std::filesystem::path& folder,
                           const std::optional<std::string>& named);

}  // namespace assay::python
