target_sources(assay_core PRIVATE aten_version.cpp head.cpp hidden.cpp label_logits.cpp logits.cpp
                                  logprob_slopes.cpp parts.cpp products.cpp request.cpp
                                  sharded.cpp softmax_stats.cpp)
target_sources(assay_python PRIVATE bindings.cpp)
target_sources(assay_kernels PRIVATE kernel_cpu.cpp)
assay_cuda_kernels(kernel_cuda.cu)
