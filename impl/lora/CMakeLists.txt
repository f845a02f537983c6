target_sources(assay_core PRIVATE lora.cpp reversible.cpp)
target_sources(assay_kernels PRIVATE kernel_cpu.cpp remainder_cpu.cpp)
target_sources(assay_python PRIVATE bindings.cpp fusable.cpp patch.cpp peft_layer.cpp saved.cpp shards.cpp)
assay_cuda_kernels(kernel_cuda.cu)

# GCC cannot see that a later run of ranks reads only the sums that an earlier one stored.
set_source_files_properties(kernel_cpu.cpp TARGET_DIRECTORY assay_kernels
                            PROPERTIES COMPILE_OPTIONS "-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
