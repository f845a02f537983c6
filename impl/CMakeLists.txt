# Headers are included as "assay/FAMILY/FILE.h".
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/include")
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}/include/assay" SYMBOLIC)

# Code on pointers and strides. It cannot see Torch's headers, so it compiles in seconds.
add_library(assay_kernels OBJECT)
target_include_directories(assay_kernels PUBLIC "${PROJECT_BINARY_DIR}/include")
target_link_libraries(assay_kernels PUBLIC hwy::hwy)

# The library for C++ programs. It is shared, so a process registers the operators once.
add_library(assay_core SHARED)
add_library(assay::core ALIAS assay_core)
target_include_directories(assay_core PUBLIC "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>")
target_link_libraries(assay_core PUBLIC torch::torch PRIVATE assay_kernels)
set_target_properties(assay_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${ASSAY_PACKAGE}/lib")

if(ASSAY_WITH_CUDA)
  target_compile_definitions(assay_core PRIVATE ASSAY_WITH_CUDA)
endif()

function(assay_cuda_kernels)
  if(ASSAY_WITH_CUDA)
    target_sources(assay_kernels PRIVATE ${ARGN})
  endif()
endfunction()

add_subdirectory(python)
add_subdirectory(kernel)
add_subdirectory(operator)
add_subdirectory(logits)
add_subdirectory(collective)
add_subdirectory(sampling)
add_subdirectory(stats)
add_subdirectory(grads)
add_subdirectory(loading)
add_subdirectory(lora)
add_subdirectory(modules)
add_subdirectory(training)

assay_compile_together(assay_core core_logits /logits/)
assay_compile_together(assay_core core .)
assay_compile_together(assay_python python_loading /loading/)
assay_compile_together(assay_python python .)
