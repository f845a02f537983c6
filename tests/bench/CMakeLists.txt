assay_test(
  harness_test
  SOURCES files_test.cpp generator_test.cpp layout_test.cpp ledger_test.cpp ranking_test.cpp
          report_test.cpp statistics_test.cpp ticks_test.cpp watchdog_test.cpp
          "${PROJECT_SOURCE_DIR}/bench/worker/measure/layout.cpp"
          "${PROJECT_SOURCE_DIR}/bench/worker/verify/generator.cpp"
  LIBRARIES assay_harness)
target_compile_options(harness_test PRIVATE -ffp-contract=off)
