target_sources(assay_core PRIVATE accelerator.cpp choice.cpp parallel.cpp tensors.cpp)
