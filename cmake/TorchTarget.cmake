# torch::torch, for the Torch in TORCH_ROOT.
# libtorch.so has no symbols of its own: it is linked because it loads the CUDA backend.
add_library(torch::torch INTERFACE IMPORTED)
target_include_directories(torch::torch INTERFACE "${TORCH_ROOT}/include"
                                                  "${TORCH_ROOT}/include/torch/csrc/api/include")
target_link_libraries(
  torch::torch INTERFACE "${TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_ROOT}/lib/libc10.so"
                         "-Wl,--push-state,--no-as-needed,${TORCH_ROOT}/lib/libtorch.so,--pop-state")
target_link_options(torch::torch INTERFACE "LINKER:--allow-shlib-undefined")
