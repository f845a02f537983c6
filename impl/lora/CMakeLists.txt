target_sources(assay_core PRIVATE lora.cpp)
target_sources(assay_kernels PRIVATE kernel_cpu.cpp)
target_sources(assay_python PRIVATE bindings.cpp patch.cpp peft_layer.cpp)
assay_cuda_kernels(kernel_cuda.cu)
