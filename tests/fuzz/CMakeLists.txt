# The parser's tests, and a quick seeded fuzz, under ASan and UBSan. The libFuzzer entry point is
# listed so that it is always compiled and linted; scripts/fuzz runs it.
assay_test(
  safetensors_header_test
  SOURCES safetensors_fuzzer.cpp safetensors_header_test.cpp
          "${PROJECT_SOURCE_DIR}/impl/loading/safetensors_header.cpp"
  LIBRARIES nlohmann_json::nlohmann_json)
target_include_directories(safetensors_header_test PRIVATE "${PROJECT_BINARY_DIR}/include")
target_compile_options(safetensors_header_test PRIVATE ${sanitize} -O0)
target_link_options(safetensors_header_test PRIVATE ${sanitize})
