target_sources(assay_core PRIVATE aten_version.cpp sampling.cpp)
target_sources(assay_kernels PRIVATE kernel_cpu.cpp)
target_sources(assay_python PRIVATE bindings.cpp)
assay_cuda_kernels(kernel_cuda.cu)

# The CPU kernel reads a row both as floats and as integer keys.
set_source_files_properties(kernel_cpu.cpp TARGET_DIRECTORY assay_kernels
                            PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)
