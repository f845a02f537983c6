# The CUDA kernels, compiled as C++ and run on the host. This needs no CUDA toolkit.

# The sanitizers stand in for a GPU's faults on misaligned and out-of-bounds accesses.

add_library(assay_emulator STATIC emulator/emulator.cpp emulator/fibre.cpp)
target_include_directories(assay_emulator PUBLIC emulator "${PROJECT_BINARY_DIR}/include")
target_compile_options(assay_emulator INTERFACE ${sanitize} -O1 -fno-strict-aliasing
                                                -Wno-unknown-pragmas)
target_link_options(assay_emulator INTERFACE ${sanitize})

set(kernels "${PROJECT_SOURCE_DIR}/impl/logits/kernel_cuda.cu")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

assay_test(
  cuda_emulated_test
  SOURCES emulator_test.cpp logits_problem.cpp logits_test.cpp pieces_test.cpp ${kernels}
  LIBRARIES assay_emulator)

set(top_p "${PROJECT_SOURCE_DIR}/impl/sampling/kernel_cuda.cu")
set_source_files_properties(${top_p} PROPERTIES LANGUAGE CXX)
assay_test(cuda_sampling_test SOURCES sampling_test.cpp ${top_p} LIBRARIES assay_emulator)

set(grads_kernel "${PROJECT_SOURCE_DIR}/impl/grads/kernel_cuda.cu")
set_source_files_properties(${grads_kernel} PROPERTIES LANGUAGE CXX)
assay_test(grads_emulated_test SOURCES grads_test.cpp ${grads_kernel} LIBRARIES assay_emulator)

set(stats_kernel "${PROJECT_SOURCE_DIR}/impl/stats/kernel_cuda.cu")
set_source_files_properties(${stats_kernel} PROPERTIES LANGUAGE CXX)
assay_test(stats_emulated_test SOURCES stats_test.cpp ${stats_kernel} LIBRARIES assay_emulator)

set(lora_kernel "${PROJECT_SOURCE_DIR}/impl/lora/kernel_cuda.cu")
set_source_files_properties(${lora_kernel} PROPERTIES LANGUAGE CXX)
assay_test(lora_emulated_test SOURCES lora_test.cpp ${lora_kernel} LIBRARIES assay_emulator)
