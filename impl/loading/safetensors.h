#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "assay/loading/safetensors_header.h"

namespace assay {

class OpenFile {
 public:
  explicit OpenFile(const std::filesystem::path& path);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

// A file whose header was checked. It is open only while it is read, since a checkpoint can have
// more files than a process has descriptors.
class StoredFile {
 public:
  StoredFile(std::filesystem::path path, const OpenFile& opened);

  const std::filesystem::path& path() const { return path_; }
  // Throws CheckpointError if it is no longer the file that was checked.
  std::unique_ptr<OpenFile> reopen() const;

 private:
  std::filesystem::path path_;
  std::array<int64_t, 4> version_;
};

// A tensor in a file, as Torch would hold it.
struct StoredTensor {
  std::shared_ptr<const StoredFile> file;
  int64_t offset = 0;  // In bytes, from the start of the file.
  // Undefined for the 6-bit floats, which Torch lacks. 4-bit floats come in pairs, so their last
  // dimension is half of the header's.
  at::ScalarType dtype = at::ScalarType::Undefined;
  std::vector<int64_t> shape;
};

struct SafetensorsFile {
  std::map<std::string, StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Reads and checks the header, and none of the data. A CheckpointError names the file and the
// cause: a truncated download, a Git LFS pointer, overlapping tensors. A file that cannot be opened
// throws std::filesystem::filesystem_error.
SafetensorsFile open_safetensors(const std::filesystem::path& path);

}  // namespace assay
