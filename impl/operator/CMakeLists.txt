target_sources(assay_core PRIVATE choice.cpp parallel.cpp tensors.cpp)
