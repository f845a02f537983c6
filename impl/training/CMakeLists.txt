target_sources(assay_python PRIVATE accelerator.cpp bindings.cpp)
