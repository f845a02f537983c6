find_package(GTest REQUIRED)
include(GoogleTest)

# One GoogleTest program: assay_test(NAME SOURCES file... LIBRARIES target...)
function(assay_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${test_SOURCES})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()

set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)

add_subdirectory(fuzz)
add_subdirectory(impl)
add_subdirectory(cuda)
add_subdirectory(rehearsal)
add_subdirectory(bench)
