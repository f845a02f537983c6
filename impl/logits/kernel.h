#pragma once

#include <cstddef>
#include <cstdint>

#include "assay/kernel/dtype.h"
#include "assay/kernel/rows.h"

// The tuned kernels, on pointers and strides. Every per-row array is contiguous. With T for the
// logits' element type, a saved summary is a RowSummary<Wide<T>>.
namespace assay::logits {

// What both passes read. There is at least one row, of at least one logit.
struct Inputs {
  Rows logits;
  const int64_t* labels = nullptr;  // Null when no log-probs are wanted.
  bool has_ignore_index = false;
  int64_t ignore_index = 0;
  double scale = 1;  // 1 / temperature, between 1e-20 and 1e20.
  // If not null, each row's own. A row with 0 is masked, and one with NaN gives NaN.
  const double* scales = nullptr;
  // If not 0, a logit x stands for tanh(gain * x), in summaries too. The scale has the cap in it.
  double gain = 0;
  // If `vocabulary` is not 0, the logits are a part of it, from column `first`. The labels are
  // columns of the whole.
  int64_t first = 0;
  int64_t vocabulary = 0;
};

// A part has no results, and for each row a summary of four numbers: a RowSummary, then the label's
// logit, or 0 if that is in another part.
struct ForwardArgs {
  Inputs in;
  DType result_dtype = DType::kFloat32;  // Of logprobs and entropy.
  void* logprobs = nullptr;              // Null when the labels are, or for a part.
  void* entropy = nullptr;               // Null when not wanted; `weighted` is then saved as 0.
  void* summaries = nullptr;             // Saved for the backward pass. Never null.
};

struct BackwardArgs {
  Inputs in;
  const void* summaries = nullptr;
  DType result_dtype = DType::kFloat32;  // Of grad_logprobs and grad_entropy.
  const void* grad_logprobs = nullptr;   // Null exactly when the labels are.
  const void* grad_entropy = nullptr;    // Null stands for zeros.
  // Contiguous, in the logits' dtype, and written in full. It may be the logits.
  void* grad_logits = nullptr;
  bool skips_label = false;  // Whether the label's column gets 0.
};

void forward_cpu(const ForwardArgs& args);
void backward_cpu(const BackwardArgs& args);

// These launch on `stream`, a cudaStream_t of the current device, and neither allocate nor
// synchronise. A failed launch throws std::runtime_error. `workspace` is uninitialised device
// memory, aligned to 16 bytes, of the size that forward_cuda_workspace_bytes gives (perhaps 0).
size_t forward_cuda_workspace_bytes(const ForwardArgs& args);
void forward_cuda(const ForwardArgs& args, void* workspace, void* stream);
void backward_cuda(const BackwardArgs& args, void* stream);
bool is_capturing_cuda(void* stream);

// Part of the table in cuda/kernels.h.
struct CudaKernels {
  decltype(&forward_cuda_workspace_bytes) logits_workspace_bytes = &forward_cuda_workspace_bytes;
  decltype(&forward_cuda) logits_forward = &forward_cuda;
  decltype(&backward_cuda) logits_backward = &backward_cuda;
  decltype(&is_capturing_cuda) is_capturing = &is_capturing_cuda;
};

}  // namespace assay::logits
