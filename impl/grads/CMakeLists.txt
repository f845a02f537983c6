target_sources(assay_core PRIVATE grads.cpp multi_tensor.cpp)
target_sources(assay_kernels PRIVATE kernel_cpu.cpp)
target_sources(assay_python PRIVATE bindings.cpp)
assay_cuda_kernels(kernel_cuda.cu)
