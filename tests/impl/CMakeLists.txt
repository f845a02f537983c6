foreach(family IN ITEMS grads logits lora sampling stats)
  assay_test(${family}_kernel_test SOURCES ${family}_kernel_test.cpp threads.cpp
             LIBRARIES assay_kernels)
endforeach()

assay_test(loading_read_test SOURCES loading_read_test.cpp LIBRARIES assay::core)

assay_test(without_cuda_test SOURCES without_cuda_test.cpp ../../impl/operator/accelerator.cpp
           LIBRARIES torch::torch)
target_include_directories(without_cuda_test PRIVATE "${PROJECT_BINARY_DIR}/include")
