// The libFuzzer entry point. scripts/fuzz builds and runs it.
#include "tests/fuzz/safetensors_target.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  assay::fuzz_safetensors(bytes);
  // Few mutations keep the length right, so the bytes also go in as a header, after a data size.
  if (size > 0) assay::fuzz_safetensors(assay::safetensors_file(bytes.substr(1), data[0]));
  return 0;
}
