find_package(Boost CONFIG REQUIRED)
find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)

# All that needs no Torch, so the program starts at once.
file(GLOB sources CONFIGURE_DEPENDS gate/*.cpp protocol/*.cpp render/*.cpp report/*.cpp
                                    statistics/*.cpp supervise/*.cpp)
add_library(assay_harness STATIC ${sources})
target_include_directories(assay_harness PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(assay_harness PUBLIC fmt::fmt-header-only nlohmann_json::nlohmann_json
                      PRIVATE Boost::headers pugixml::pugixml)
# Only parsing is hot, and this halves the time to compile the rest.
target_compile_options(assay_harness PUBLIC -O1)
set_source_files_properties(report/json.cpp PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(protocol/installation.cpp PROPERTIES COMPILE_DEFINITIONS
                            "ASSAY_BUILD_PYTHON=\"${Python_EXECUTABLE}\"")
add_subdirectory(render)
assay_compile_together(assay_harness judging "/(gate|render)/")
assay_compile_together(assay_harness supervise /supervise/)
assay_compile_together(assay_harness model
                       "/statistics/|/protocol/[^i]|/report/[^j]") # Not the two files above.

add_executable(assay cli/commands.cpp cli/main.cpp)
target_compile_definitions(assay PRIVATE "ASSAY_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(assay PRIVATE assay_harness CLI11::CLI11)
assay_compile_together(assay cli .)

# It is preloaded into a worker, to replace malloc and pthread_create.
add_library(assay_preload SHARED worker/heap.cpp worker/new_threads.cpp)
target_link_libraries(assay_preload PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(assay_preload PUBLIC "${PROJECT_SOURCE_DIR}")

# The harness's own hot loops.
add_library(assay_probes OBJECT worker/measure/stream.cpp worker/verify/generator.cpp)
target_include_directories(assay_probes PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(assay_probes PUBLIC hwy::hwy)
# A fused multiply-add would give the generator other bits on other processors.
target_compile_options(assay_probes PRIVATE -ffp-contract=off)

# One rank: the environment's own Python loads it, and it runs the catalog's cases. It reaches the
# library only through Python, so that it can load another build's.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS worker/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(assay_worker/.*|heap.cpp|new_threads.cpp|stream.cpp|generator.cpp)$")
add_library(assay_worker MODULE ${sources})
target_compile_definitions(assay_worker PRIVATE "ASSAY_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(assay_worker PRIVATE torch::python assay_harness assay_preload assay_probes
                                           benchmark::benchmark)
set_target_properties(assay_worker PROPERTIES CXX_VISIBILITY_PRESET hidden)
assay_compile_together(assay_worker worker .)

set_target_properties(
  assay assay_preload assay_worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${ASSAY_PACKAGE}/bin"
                                           LIBRARY_OUTPUT_DIRECTORY "${ASSAY_PACKAGE}/bin")
add_dependencies(assay assay_worker assay_python)
assay_link_into("${ASSAY_SITE}" assay_catalog worker/assay_worker supervise/assay_builds.py
                ../reference/assay_reference)
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/records" "${ASSAY_SITE}/assay_records" SYMBOLIC)
assay_link_into("${ASSAY_PACKAGE}" ../golden ../examples)
