#pragma once

#include <ATen/core/Tensor.h>

#include "assay/kernel/dtype.h"
#include "assay/kernel/rows.h"

// From Torch's tensors to what the kernels take.
namespace assay {

// Whether `dtype` is float64, float32, bfloat16 or float16.
bool is_kernel_dtype(at::ScalarType dtype);
DType kernel_dtype(at::ScalarType dtype);

// Whether an operator on this tensor's device is to use its tuned kernel.
bool use_tuned_kernel(const at::Tensor& tensor);

// The rows of a tensor of one dimension or more, in place. Only if its leading dimensions cannot be
// merged into Rows::kMaxRank is `tensor` replaced by a contiguous copy.
Rows rows_of(at::Tensor& tensor);

// The tensor's elements, or null for an undefined tensor.
const void* data_or_null(const at::Tensor& tensor);

// A contiguous tensor of the same shape, dtype and device, which the caller will write in full.
at::Tensor output_like(const at::Tensor& tensor);

// Uninitialised bytes for a kernel on the current stream. They may be dropped once it is launched.
at::Tensor workspace_on(at::Device device, size_t bytes);

// Whether autocast would run softmax, sums and the like in float32 for this tensor. It does on
// accelerators, and does not on the CPU.
bool autocast_widens(const at::Tensor& tensor);

// Whether torch.func or forward-mode AD is differentiating this tensor. A C++ autograd Function
// supports neither, so the operator must then be composed of differentiable ATen calls.
bool needs_composite_derivative(const at::Tensor& tensor);

}  // namespace assay
