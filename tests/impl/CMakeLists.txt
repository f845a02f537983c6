foreach(family IN ITEMS grads logits lora sampling stats)
  assay_test(${family}_kernel_test SOURCES ${family}_kernel_test.cpp threads.cpp
             LIBRARIES assay_kernels)
endforeach()

assay_test(loading_read_test SOURCES loading_read_test.cpp LIBRARIES assay::core)
