#include "assay/operator/accelerator.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>

#include "assay/cuda/kernels.h"

namespace assay {
namespace {

std::map<c10::DeviceType, cuda::Kernels>& registry() {
  static std::map<c10::DeviceType, cuda::Kernels> kernels{
#ifdef ASSAY_WITH_CUDA
      {c10::DeviceType::CUDA, cuda::Kernels{}}
#endif
  };
  return kernels;
}

}  // namespace

void register_kernels(c10::DeviceType type, const cuda::Kernels& kernels) {
  registry().insert_or_assign(type, kernels);
}

bool has_kernels(c10::DeviceType type) { return registry().contains(type); }

const cuda::Kernels& kernels_for(c10::Device device) { return registry().at(device.type()); }

void* current_stream(c10::Device device) {
  const c10::impl::VirtualGuardImpl backend(device.type());
  return backend.getStreamNativeHandle(backend.getStream(device));
}

}  // namespace assay
