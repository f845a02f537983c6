Python_add_library(assay_python MODULE WITH_SOABI define.cpp module.cpp)
target_link_libraries(assay_python PRIVATE assay::core torch::python)
set_target_properties(assay_python PROPERTIES OUTPUT_NAME _C CXX_VISIBILITY_PRESET hidden
                                              LIBRARY_OUTPUT_DIRECTORY "${ASSAY_PACKAGE}")

file(WRITE "${ASSAY_PACKAGE}/torch_version.txt" "${TORCH_VERSION}\n")
file(GLOB package_files CONFIGURE_DEPENDS torch_assay/*.py)
assay_link_into("${ASSAY_PACKAGE}" ${package_files} torch_assay/_C)
