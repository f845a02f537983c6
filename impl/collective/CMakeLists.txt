target_sources(assay_core PRIVATE collective.cpp)
