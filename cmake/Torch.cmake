# Targets for the Torch of the chosen Python. Torch's own CMake package is not used: with a CUDA
# wheel it demands a CUDA toolkit, and a machine without one must still build the CPU path.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import torch; print(torch.__path__[0], torch.__version__, torch.version.cuda or '', sep=';')"
  OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT torch_facts)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import Torch. Install Torch first, and give pip "
                      "--no-build-isolation.")
endif()
list(POP_FRONT torch_facts TORCH_ROOT TORCH_VERSION TORCH_CUDA_VERSION)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "assay needs Torch 2.11 or newer; ${Python_EXECUTABLE} has ${TORCH_VERSION}")
endif()
message(STATUS "Torch ${TORCH_VERSION} in ${TORCH_ROOT}")
# Another Torch in the same place must configure the build again.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")

include("${CMAKE_CURRENT_LIST_DIR}/TorchTarget.cmake")

# The tensor casters, and the pybind11 among Torch's headers, whose ABI is Torch's own.
add_library(torch::python INTERFACE IMPORTED)
target_link_libraries(torch::python INTERFACE torch::torch Python::Module
                                              "${TORCH_ROOT}/lib/libtorch_python.so")
