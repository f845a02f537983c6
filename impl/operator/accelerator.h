#pragma once

#include <c10/core/Device.h>

// Which kernels and which stream serve a device other than the CPU.
namespace assay {

namespace cuda {
struct Kernels;
}

// A build with CUDA has that device's already. Call it before any operator runs.
void register_kernels(c10::DeviceType type, const cuda::Kernels& kernels);
bool has_kernels(c10::DeviceType type);
const cuda::Kernels& kernels_for(c10::Device device);

// Torch's current stream on the device, as the kernels take it.
void* current_stream(c10::Device device);

}  // namespace assay
