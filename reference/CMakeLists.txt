add_library(assay_reference STATIC interpreter.cpp)
target_include_directories(assay_reference PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(assay_reference PUBLIC torch::python Python::Python)
set_target_properties(assay_reference PROPERTIES CXX_VISIBILITY_PRESET hidden)

assay_link_into("${ASSAY_SITE}" assay_reference)
