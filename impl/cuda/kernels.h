#pragma once

#include "assay/grads/kernel.h"
#include "assay/logits/kernel.h"
#include "assay/lora/remainder.h"
#include "assay/sampling/kernel.h"
#include "assay/stats/advantages_kernel.h"
#include "assay/stats/kernel.h"

namespace assay::cuda {

// The entry points of the .cu files. Operators reach them only through this table, so that the
// same operator code serves a GPU and the tests' emulated device. `Kernels{}` has those that are
// linked into the caller's own library.
struct Kernels : logits::CudaKernels,
                 sampling::CudaKernels,
                 stats::CudaKernels,
                 stats::AdvantageKernels,
                 grads::CudaKernels,
                 lora::CudaKernels,
                 lora::RemainderKernels {};

}  // namespace assay::cuda
