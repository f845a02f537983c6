# The CUDA kernels, compiled as C++ and run on the host. This needs no CUDA toolkit.
add_library(assay_emulator STATIC emulator/emulator.cpp emulator/fibre.cpp)
target_include_directories(assay_emulator PUBLIC emulator "${PROJECT_BINARY_DIR}/include")
# The sanitizers stand in for a GPU's faults on misaligned and out-of-bounds accesses.
target_compile_options(assay_emulator INTERFACE ${sanitize} -O1 -fno-strict-aliasing
                                                -Wno-unknown-pragmas)
target_link_options(assay_emulator INTERFACE ${sanitize})

# FAMILY_emulated_test, from the family's kernel_cuda.cu, FAMILY_test.cpp and any further sources.
function(assay_emulated_test family)
  set(kernel "${PROJECT_SOURCE_DIR}/impl/${family}/kernel_cuda.cu")
  set_source_files_properties("${kernel}" PROPERTIES LANGUAGE CXX)
  assay_test(${family}_emulated_test SOURCES ${family}_test.cpp ${ARGN} "${kernel}"
             LIBRARIES assay_emulator)
endfunction()

assay_emulated_test(grads)
assay_emulated_test(logits emulator_test.cpp logits_problem.cpp pieces_test.cpp)
assay_emulated_test(lora)
assay_emulated_test(sampling)
assay_emulated_test(stats)
