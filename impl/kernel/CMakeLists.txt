target_sources(assay_kernels PRIVATE isa.cpp)
