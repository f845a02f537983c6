#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// The safetensors format: a little-endian 64-bit length, a JSON header of that length, then the
// data.
namespace assay {

// A checkpoint that is damaged, or is not what its name says.
class CheckpointError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;
inline constexpr size_t kMaxStoredDimensions = 64;

struct StoredEntry {
  std::string dtype;  // As the format spells it: "BF16".
  std::vector<int64_t> shape;
  int64_t begin = 0;  // In bytes, from the start of the data.
  int64_t end = 0;
};

struct SafetensorsHeader {
  std::map<std::string, StoredEntry> tensors;
  std::map<std::string, std::string> metadata;
};

// The header's length, from the first bytes of a file: 64 of them, or all that it has.
uint64_t safetensors_header_length(std::string_view start, uint64_t file_bytes);

// Accepts only a header whose tensors cover the `data_bytes` after it exactly once.
SafetensorsHeader parse_safetensors_header(std::string_view json, uint64_t data_bytes);

}  // namespace assay
