# Sets ASSAY_WITH_CUDA, and enables the language, when both nvcc and a CUDA build of Torch exist.
set(ASSAY_WITH_CUDA OFF)
if(ASSAY_CUDA AND TORCH_CUDA_VERSION)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()

if(ASSAY_CUDA AND TORCH_CUDA_VERSION AND CMAKE_CUDA_COMPILER)
  set(ASSAY_WITH_CUDA ON)
  # Machine code for A100 and H100, and PTX for whatever is newer.
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPU architectures to compile for")
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  # CMake 3.25.1, which Debian 12 has, does not know the flag for this standard.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
  add_library(torch::cuda INTERFACE IMPORTED)
  target_include_directories(torch::cuda INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(torch::cuda INTERFACE "${TORCH_ROOT}/lib/libc10_cuda.so")
else()
  message(STATUS "Building without the CUDA kernels")
endif()
