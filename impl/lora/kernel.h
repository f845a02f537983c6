#pragma once

#include <cstdint>
#include <functional>

#include "assay/kernel/dtype.h"

// The tuned kernels: a low-rank update of a matrix, in place.
namespace assay::lora {

// A matrix of any dtype and strides, which is only read.
struct Operand {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  template <typename Real>
  ASSAY_HOST_DEVICE Real at(int64_t row, int64_t column) const {
    return load_element<Real>(data, dtype, row * row_stride + column * column_stride);
  }
};

// A running sum's error grows with its length, so a longer one is made of runs of so many ranks.
inline constexpr int64_t kRunOfRanks = 32;

// weight = factor * weight + scale * (left @ right), element by element. Products are summed in
// Wide<T>, and the weight joins last, so that it is rounded once.
struct Problem {
  void* weight = nullptr;  // Each row is contiguous, and no two overlap.
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t rank = 0;
  Operand left;    // rows x rank.
  Operand right;   // rank x columns.
  Operand factor;  // rows x columns, with a stride of 0 in one of them. No data means 1.
  double scale = 1;
};

void merge_cpu(const Problem& problem);

inline constexpr int64_t kStripRows = 6;

// Whole rows that have just been merged.
struct Strip {
  int64_t first_row, rows;
  // What they held before, and what a merge with the opposite scale would now make of them.
  char *old, *undone;
  int64_t stride;  // Of those two, in bytes.
};

// Like merge_cpu without a factor, but the thread that has merged a strip then calls `done`. The
// strip has `old` and `undone` only if `undoes`.
void merge_strips_cpu(const Problem& problem, bool undoes,
                      const std::function<void(const Strip&)>& done);

// Launches on `stream`, a cudaStream_t of the current device. It neither allocates nor
// synchronises. `workspace` is uninitialised device memory, aligned to 16 bytes, of the size that
// merge_cuda_workspace_bytes gives (perhaps 0).
size_t merge_cuda_workspace_bytes(const Problem& problem);
void merge_cuda(const Problem& problem, void* workspace, void* stream);

// Part of the table in cuda/kernels.h.
struct CudaKernels {
  decltype(&merge_cuda_workspace_bytes) lora_workspace_bytes = &merge_cuda_workspace_bytes;
  decltype(&merge_cuda) lora_merge = &merge_cuda;
};

}  // namespace assay::lora
