target_sources(assay_core PRIVATE lora.cpp reversible.cpp)
target_sources(assay_kernels PRIVATE kernel_cpu.cpp remainder_cpu.cpp)
target_sources(assay_python PRIVATE bindings.cpp fusable.cpp patch.cpp peft_layer.cpp saved.cpp shards.cpp)
assay_cuda_kernels(kernel_cuda.cu)
