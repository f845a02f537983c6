#pragma once

#include <cstddef>
#include <cstdint>

#include "assay/kernel/rows.h"
#include "assay/sampling/cut.h"

// The tuned top-p kernels, on pointers and strides.
namespace assay::sampling {

// The CUDA kernel counts in 32 bits.
inline constexpr int64_t kMaxCudaLength = UINT32_MAX;

// A row with a negative or non-finite value gets NaN throughout, and this as its last kept column.
inline constexpr int64_t kBadRow = -1;

struct Args {
  Rows probabilities;  // At least one row, of at least one token.
  Goal goal;
  double filter_value = 0;       // Finite, not negative, and exact in the probabilities' dtype.
  void* filtered = nullptr;      // Contiguous, in the probabilities' dtype, and written in full.
  int64_t* last_kept = nullptr;  // For each row, the column of the last token that is kept.
};

void top_p_cpu(const Args& args);

// Launches on `stream`, a cudaStream_t of the current device, and neither allocates nor
// synchronises. A failed launch throws std::runtime_error. `workspace` is uninitialised device
// memory, aligned to 16 bytes, of the size that top_p_cuda_workspace_bytes gives (perhaps 0).
size_t top_p_cuda_workspace_bytes(const Args& args);
void top_p_cuda(const Args& args, void* workspace, void* stream);

// Part of the table in cuda/kernels.h.
struct CudaKernels {
  decltype(&top_p_cuda_workspace_bytes) top_p_workspace_bytes = &top_p_cuda_workspace_bytes;
  decltype(&top_p_cuda) top_p = &top_p_cuda;
};

}  // namespace assay::sampling
