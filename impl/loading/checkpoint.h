#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "assay/loading/bindings.h"
#include "assay/loading/read.h"

// Which files of a folder are the checkpoint, and what they hold.
namespace assay::python {

// A tensor that is still in its safetensors file, one that torch.load has mapped, or the result of
// converting others.
struct CheckpointTensor {
  StoredTensor stored;               // In the last two cases it has no file, and
  std::function<at::Tensor()> load;  // this gives the tensor. It needs the GIL.

  at::Tensor whole() const { return load ? load() : read_tensor(stored); }
};

struct Checkpoint {
  std::filesystem::path folder;
  std::map<std::string, CheckpointTensor> tensors;
  std::map<std::string, py::object> objects;  // Entries of a pickle that are not tensors.
};

// The files that a config names.
struct NamedFiles {
  std::optional<std::string>
      weights;                     // Its `transformers_weights`, which outranks the usual names.
  std::vector<std::string> extra;  // Its `extra_files`, which are read too if they exist.
};

// In from_pretrained's order.
inline constexpr std::array kUsualNames{"model.safetensors", "model.safetensors.index.json",
                                        "pytorch_model.bin", "pytorch_model.bin.index.json"};

struct CheckpointFiles {
  std::vector<std::filesystem::path> paths;
  std::map<std::string, std::filesystem::path> path_of_key;  // From the index, if there is one.
};

// From a str, bytes or os.PathLike.
std::filesystem::path to_path(const py::handle& path);
py::str to_str(const std::filesystem::path& path);

CheckpointFiles choose_files(const std::filesystem::path& folder, const NamedFiles& named = {});

// The mapping in a .bin or .pt file.
py::object load_pickle(const std::filesystem::path& path, bool map_if_possible);

// Reads headers and no data, except from pickles too old to be mapped.
Checkpoint open_checkpoint(const std::filesystem::path& folder, const NamedFiles& named);

}  // namespace assay::python
