# The CUDA kernels, compiled as C++ and run on the host. This needs no CUDA toolkit.
add_library(assay_emulator STATIC emulator/emulator.cpp emulator/fibre.cpp emulator/matrix.cpp
                                  emulator/memory.cpp)
target_include_directories(assay_emulator PUBLIC emulator "${PROJECT_BINARY_DIR}/include")
# The sanitizers stand in for a GPU's faults on misaligned and out-of-bounds accesses.
target_compile_options(assay_emulator INTERFACE ${sanitize} -O1 -fno-strict-aliasing
                                                -Wno-unknown-pragmas)
target_link_options(assay_emulator INTERFACE ${sanitize})

add_library(assay_emulated_device OBJECT device.cpp)
target_compile_definitions(assay_emulated_device PUBLIC ASSAY_EMULATED)
target_link_libraries(assay_emulated_device PUBLIC assay_emulator GTest::gtest)

if(ASSAY_WITH_CUDA)
  add_library(assay_real_device OBJECT device.cpp)
  target_include_directories(assay_real_device PUBLIC "${PROJECT_BINARY_DIR}/include"
                                                      "${PROJECT_SOURCE_DIR}")
  target_include_directories(assay_real_device SYSTEM
                             PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(assay_real_device PUBLIC -O1)
  target_link_libraries(assay_real_device PUBLIC GTest::gtest)
  add_custom_target(device_tests)
endif()

# FAMILY_device_test and FAMILY_emulated_test, from FAMILY_test.cpp and the family's kernels:
# assay_cuda_tests(FAMILY [SOURCES file...] [EMULATED_ONLY file...])
function(assay_cuda_tests family)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;EMULATED_ONLY")
  set(sources ${family}_test.cpp ${test_SOURCES})

  # This one comes first, because scripts/tidy.py takes a file's last command.
  if(ASSAY_WITH_CUDA)
    # The very machine code that the library has.
    add_executable(${family}_device_test ${sources}
                   "$<FILTER:$<TARGET_OBJECTS:assay_kernels>,INCLUDE,/${family}/kernel_cuda[^/]*$>")
    target_link_libraries(${family}_device_test PRIVATE assay_real_device GTest::gtest_main)
    gtest_discover_tests(${family}_device_test TEST_PREFIX device. DISCOVERY_MODE PRE_TEST
                         DISCOVERY_TIMEOUT 60)
    add_dependencies(device_tests ${family}_device_test)
  endif()

  set(kernel "${PROJECT_SOURCE_DIR}/impl/${family}/kernel_cuda.cu")
  set_source_files_properties("${kernel}" PROPERTIES LANGUAGE CXX)
  assay_test(${family}_emulated_test SOURCES ${sources} ${test_EMULATED_ONLY} "${kernel}"
             LIBRARIES assay_emulated_device)
endfunction()

assay_cuda_tests(grads)
assay_cuda_tests(logits SOURCES logits_problem.cpp EMULATED_ONLY emulator_test.cpp pieces_test.cpp)
assay_cuda_tests(lora)
assay_cuda_tests(sampling)
assay_cuda_tests(stats)
