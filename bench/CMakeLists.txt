find_package(benchmark REQUIRED)
find_package(Boost CONFIG REQUIRED)
find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)

# Reports and the supervisor. They need no Torch, so the program starts at once.
add_library(
  assay_harness STATIC
  cli/commands.cpp
  cli/repeat.cpp
  gate/changes.cpp
  gate/command.cpp
  gate/comparable.cpp
  gate/demands.cpp
  gate/findings.cpp
  gate/gate.cpp
  gate/policy.cpp
  gate/time.cpp
  gate/verdict.cpp
  report/field.cpp
  report/failures.cpp
  report/files.cpp
  report/json.cpp
  report/merge.cpp
  report/pool.cpp
  report/ranking.cpp
  report/report.cpp
  report/response.cpp
  report/rounds.cpp
  report/skipped_work.cpp
  report/statistics.cpp
  report/stored.cpp
  report/terminal.cpp
  supervise/candidate.cpp
  supervise/contest.cpp
  supervise/installation.cpp
  supervise/launch.cpp
  supervise/ledger.cpp
  supervise/memory.cpp
  supervise/nursery.cpp
  supervise/process.cpp
  supervise/progress.cpp
  supervise/shrink.cpp
  supervise/socket.cpp
  supervise/supervisor.cpp
  supervise/watchdog.cpp)
target_include_directories(assay_harness PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(assay_harness PUBLIC fmt::fmt-header-only nlohmann_json::nlohmann_json
                      PRIVATE Boost::headers)
# Only parsing and fitting are hot, and this halves the time to compile the rest.
target_compile_options(assay_harness PUBLIC -O1)
set_source_files_properties(report/json.cpp report/response.cpp report/statistics.cpp
                            PROPERTIES COMPILE_OPTIONS -O2)
add_subdirectory(render)
set_source_files_properties(supervise/installation.cpp PROPERTIES COMPILE_DEFINITIONS
                            "ASSAY_BUILD_PYTHON=\"${Python_EXECUTABLE}\"")

add_executable(assay cli/main.cpp)
target_compile_definitions(assay PRIVATE "ASSAY_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(assay PRIVATE assay_harness CLI11::CLI11)

# The harness's own hot loops.
add_library(assay_probes OBJECT measure/heap.cpp measure/stream.cpp verify/generator.cpp)
target_include_directories(assay_probes PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(assay_probes PUBLIC hwy::hwy)
# A fused multiply-add would give the generator other bits on other processors.
target_compile_options(assay_probes PRIVATE -ffp-contract=off)

# One rank: it embeds Python, and runs the catalog's cases.
add_executable(
  assay-worker
  measure/contention.cpp
  measure/device.cpp
  measure/layout.cpp
  measure/measure.cpp
  measure/pace.cpp
  measure/seating.cpp
  measure/timing.cpp
  verify/compare.cpp
  verify/exact.cpp
  verify/golden.cpp
  verify/inputs.cpp
  verify/observation.cpp
  verify/record.cpp
  verify/threads.cpp
  verify/timed_inputs.cpp
  verify/verifier.cpp
  worker/candidate.cpp
  worker/channel.cpp
  worker/environment.cpp
  worker/main.cpp
  worker/plan.cpp
  worker/ranks.cpp
  worker/run.cpp)
target_link_libraries(assay-worker PRIVATE assay::core assay_harness assay_probes assay_reference
                                           benchmark::benchmark)
target_precompile_headers(assay-worker PRIVATE <ATen/ATen.h> <torch/csrc/utils/pybind.h>
                          <nlohmann/json.hpp>)
set_target_properties(assay-worker PROPERTIES CXX_VISIBILITY_PRESET hidden)
set_source_files_properties(worker/environment.cpp PROPERTIES COMPILE_DEFINITIONS
                            "ASSAY_VERSION=\"${PROJECT_VERSION}\"")

set_target_properties(assay assay-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${ASSAY_PACKAGE}/bin")
add_dependencies(assay assay-worker assay_python)
assay_link_into("${ASSAY_SITE}" assay_catalog)
assay_link_into("${ASSAY_PACKAGE}" ../golden ../examples)
