target_sources(assay_core PRIVATE batches.cpp clip.cpp norm.cpp sketch.cpp summary.cpp multi_tensor.cpp)
target_sources(assay_kernels PRIVATE kernel_cpu.cpp)
target_sources(assay_python PRIVATE bindings.cpp model.cpp)
assay_cuda_kernels(kernel_cuda.cu)
