target_sources(assay_core PRIVATE advantages.cpp aten_version.cpp operators.cpp stats.cpp)
target_sources(assay_kernels PRIVATE kernel_cpu.cpp)
assay_cuda_kernels(kernel_cuda.cu)
target_sources(assay_python PRIVATE bindings.cpp)
