cmake_minimum_required(VERSION 3.25)
project(assay VERSION 0.1.0 LANGUAGES C CXX)

option(ASSAY_TESTS "Build the tests" ON)
option(ASSAY_CUDA "Compile the CUDA kernels when nvcc and a CUDA build of Torch are present" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development)
include(cmake/Torch.cmake)
include(cmake/Cuda.cmake)
include(cmake/Site.cmake)

add_subdirectory(impl)
add_subdirectory(reference)
add_subdirectory(bench)
add_subdirectory(examples)

if(ASSAY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
