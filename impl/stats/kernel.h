#pragma once

#include <cstdint>

#include "assay/kernel/dtype.h"
#include "assay/stats/moments.h"
#include "assay/stats/strided.h"

// The tuned kernels, on pointers and strides.
namespace assay::stats {

struct Sample {
  int64_t length = 0;  // Of both. It may be 0.
  Strided values;
  Strided weights;  // Without data, every weight is 1.
};

// Summaries of the parts of a sample, or of each rank's. There is at least one.
struct Parts {
  const Moments* data = nullptr;
  int64_t count = 0;
};

struct WhitenArgs {
  int64_t length = 0;
  Strided values;
  Parts parts;  // Merged, they give the mean and the variance.
  bool shift_mean = true;
  DType dtype = DType::kFloat32;
  void* out = nullptr;  // Contiguous, aligned to 16 bytes, and written in full.
};

// `summarize` writes part_count(sample.length) parts, which depends on nothing but the length.
int64_t part_count_cpu(int64_t length);
void summarize_cpu(const Sample& sample, Moments* parts);
Moments merge_cpu(Parts parts);
void whiten_cpu(const WhitenArgs& args);

// Each is one launch on `stream`, a cudaStream_t of the current device, and neither allocates nor
// synchronises. A failed launch throws std::runtime_error.
int64_t part_count_cuda(int64_t length);
void summarize_cuda(const Sample& sample, Moments* parts, void* stream);
void merge_cuda(Parts parts, Moments* merged, void* stream);
void whiten_cuda(const WhitenArgs& args, void* stream);

// Part of the table in cuda/kernels.h.
struct CudaKernels {
  decltype(&part_count_cuda) part_count = &part_count_cuda;
  decltype(&summarize_cuda) summarize = &summarize_cuda;
  decltype(&merge_cuda) merge_moments = &merge_cuda;
  decltype(&whiten_cuda) whiten = &whiten_cuda;
};

}  // namespace assay::stats
