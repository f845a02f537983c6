#pragma once

#include <cstdlib>
#include <string_view>

#include "assay/loading/safetensors_header.h"

namespace assay {

// Parses the bytes as a safetensors file, and says whether they are one. It aborts if a header that
// was accepted would let a reader leave the file, or does not account for all of it.
inline bool fuzz_safetensors(std::string_view file) {
  try {
    const uint64_t length = safetensors_header_length(file.substr(0, 64), file.size());
    const auto data = static_cast<int64_t>(file.substr(8 + length).size());
    int64_t covered = 0;
    for (const auto& [name, entry] :
         parse_safetensors_header(file.substr(8, length), data).tensors) {
      double elements = 1;
      for (const int64_t size : entry.shape) elements *= static_cast<double>(size);
      const auto bytes = static_cast<double>(entry.end - entry.begin);
      // An element takes from half a byte to eight.
      if (entry.begin < 0 || entry.end > data || bytes < elements / 2 || bytes > elements * 8) {
        std::abort();
      }
      covered += entry.end - entry.begin;
    }
    if (covered != data) std::abort();
    return true;
  } catch (const CheckpointError&) {
    return false;
  }
}

inline std::string safetensors_file(const std::string& header, size_t data_bytes) {
  std::string file;
  for (int byte = 0; byte < 8; ++byte) file += static_cast<char>(header.size() >> 8 * byte);
  return file + header + std::string(data_bytes, 'x');
}

}  // namespace assay
