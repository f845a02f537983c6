target_sources(assay_python PRIVATE bindings.cpp)
