target_sources(assay_kernels PRIVATE huge_pages.cpp isa.cpp)
