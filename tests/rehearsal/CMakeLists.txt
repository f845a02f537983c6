# The test-only device. With build/rehearsal on PYTHONPATH, `import torch` loads it.
set(folder "${PROJECT_BINARY_DIR}/rehearsal")

# The CUDA kernels under the emulator, optimised and without the sanitizers.
file(GLOB kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/impl/*/kernel_cuda.cu")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
                                                  "-fno-strict-aliasing;-Wno-unknown-pragmas")

add_library(assay_rehearsal MODULE backend.cpp memory.cpp operators.cpp streams.cpp ${kernels}
                                   ../cuda/emulator/emulator.cpp ../cuda/emulator/fibre.cpp
                                   ../cuda/emulator/matrix.cpp)
target_include_directories(assay_rehearsal PRIVATE "${PROJECT_SOURCE_DIR}" ../cuda/emulator)
target_link_libraries(assay_rehearsal PRIVATE assay::core)
# Hidden, because the library has the real kernels under the same names.
set_target_properties(assay_rehearsal PROPERTIES CXX_VISIBILITY_PRESET hidden
                                                 LIBRARY_OUTPUT_DIRECTORY "${folder}")

file(WRITE "${folder}/assay_rehearsal-0.dist-info/METADATA" "Name: assay_rehearsal\nVersion: 0\n")
file(WRITE "${folder}/assay_rehearsal-0.dist-info/entry_points.txt"
     "[torch.backends]\nrehearsal = assay_rehearsal:install\n")
assay_link_into("${folder}" assay_rehearsal.py)
