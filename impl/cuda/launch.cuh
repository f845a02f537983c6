#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace assay::cuda {

// Enqueues `kernel` on `stream` without synchronising, so it can be captured in a graph. No blocks
// is no work. A grid holds at most 2^31 - 1 blocks, so a kernel must loop over its work in steps
// of gridDim.x. Throws std::runtime_error, which starts with `name`, if the launch is refused.
template <class... Parameters, class... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), int64_t blocks, int threads,
            cudaStream_t stream, const Arguments&... arguments) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min<int64_t>(blocks, INT32_MAX)));
  config.blockDim = dim3(threads);
  config.stream = stream;
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Clears it, or the next caller to check would be blamed.
  throw std::runtime_error(std::string(name) +
                           ": CUDA launch failed: " + cudaGetErrorString(error));
}

}  // namespace assay::cuda
