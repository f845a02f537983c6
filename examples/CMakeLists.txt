# `assay` compiles a candidate when it is entered. This only keeps the example from rotting.
if(ASSAY_WITH_CUDA)
  add_library(entropy_candidate OBJECT entropy.cu)
  target_link_libraries(entropy_candidate PRIVATE torch::torch torch::cuda)
  set_target_properties(entropy_candidate PROPERTIES CUDA_ARCHITECTURES 80-real)
endif()

# Torch's wheels have Gloo's code but not its headers, which ProcessGroupGloo.hpp includes.
find_path(GLOO_INCLUDE_DIR gloo/context.h)
if(NOT GLOO_INCLUDE_DIR)
  message(WARNING "Building without the example: it needs Gloo's headers (Debian's libgloo-dev)")
  return()
endif()

add_executable(sharded_norm sharded_norm.cpp)
target_link_libraries(sharded_norm PRIVATE assay::core)
target_include_directories(sharded_norm SYSTEM PRIVATE "${GLOO_INCLUDE_DIR}")
target_compile_definitions(sharded_norm PRIVATE USE_C10D_GLOO)

if(ASSAY_WITH_CUDA)
  # The NCCL that Torch was built with, since the layout of ProcessGroupNCCL depends on its version.
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS "${TORCH_ROOT}/../nvidia/nccl/include")
endif()
if(ASSAY_WITH_CUDA AND NCCL_INCLUDE_DIR)
  target_include_directories(sharded_norm SYSTEM BEFORE PRIVATE "${NCCL_INCLUDE_DIR}")
  target_compile_definitions(sharded_norm PRIVATE USE_C10D_NCCL)
  target_link_libraries(sharded_norm PRIVATE torch::cuda "${TORCH_ROOT}/lib/libtorch_cuda.so")
endif()
