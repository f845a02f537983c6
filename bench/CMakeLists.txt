find_package(benchmark REQUIRED)
find_package(Boost CONFIG REQUIRED)
find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)

# All that needs no Torch, so the program starts at once.
file(GLOB sources CONFIGURE_DEPENDS gate/*.cpp protocol/*.cpp report/*.cpp statistics/*.cpp supervise/*.cpp)
add_library(assay_harness STATIC cli/commands.cpp ${sources})
target_include_directories(assay_harness PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(assay_harness PUBLIC fmt::fmt-header-only nlohmann_json::nlohmann_json
                      PRIVATE Boost::headers)
# Only parsing is hot, and this halves the time to compile the rest.
target_compile_options(assay_harness PUBLIC -O1)
target_precompile_headers(assay_harness PRIVATE <fmt/format.h> <nlohmann/json.hpp>)
set_source_files_properties(report/json.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
add_subdirectory(render)
set_source_files_properties(protocol/installation.cpp PROPERTIES COMPILE_DEFINITIONS
                            "ASSAY_BUILD_PYTHON=\"${Python_EXECUTABLE}\"")

add_executable(assay cli/main.cpp)
target_compile_definitions(assay PRIVATE "ASSAY_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(assay PRIVATE assay_harness CLI11::CLI11)

# The harness's own hot loops.
add_library(assay_probes OBJECT worker/heap.cpp worker/measure/stream.cpp worker/verify/generator.cpp)
target_include_directories(assay_probes PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(assay_probes PUBLIC hwy::hwy)
# A fused multiply-add would give the generator other bits on other processors.
target_compile_options(assay_probes PRIVATE -ffp-contract=off)

# One rank: it embeds Python, and runs the catalog's cases. It reaches the library only through
# Python, so that it can load another build's.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS worker/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(assay_worker/.*|heap.cpp|stream.cpp|generator.cpp)$")
add_executable(assay-worker ${sources})
target_link_libraries(assay-worker PRIVATE torch::torch assay_harness assay_probes assay_reference
                                           benchmark::benchmark)
target_precompile_headers(assay-worker PRIVATE <ATen/ATen.h> <torch/csrc/utils/pybind.h>
                          <nlohmann/json.hpp>)
set_target_properties(assay-worker PROPERTIES CXX_VISIBILITY_PRESET hidden)
set_source_files_properties(worker/main.cpp PROPERTIES COMPILE_DEFINITIONS
                            "ASSAY_VERSION=\"${PROJECT_VERSION}\"")

set_target_properties(assay assay-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${ASSAY_PACKAGE}/bin")
add_dependencies(assay assay-worker assay_python)
assay_link_into("${ASSAY_SITE}" assay_catalog worker/assay_worker supervise/assay_builds.py)
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/records" "${ASSAY_SITE}/assay_records" SYMBOLIC)
assay_link_into("${ASSAY_PACKAGE}" ../golden ../examples)
