#pragma once

#include <ATen/core/Tensor.h>

// The operators assay::sum_of_squares and assay::scale_. Each takes strided floating-point tensors
// on one device, of any shapes and dtypes, and neither synchronises nor has a gradient.
namespace assay::grads {

// The sum of weights[i] times the squares of tensors[i], as a float64 tensor of no dimensions.
// There must be at least one tensor.
at::Tensor sum_of_squares(at::TensorList tensors, c10::ArrayRef<double> weights);

// Multiplies in place, in float64. A tensor that is listed twice is scaled once.
void scale_(at::TensorList tensors, double factor);

// Calls `body` on views that partition the tensor, small enough to widen to float64. They depend on
// its shape alone, so they match between ranks.
template <typename Body>
void for_each_part(const at::Tensor& tensor, const Body& body) {
  // ATen sums so few on one thread of a CPU, in a fixed order. An accelerator wants few launches.
  const int64_t budget = tensor.is_cpu() ? int64_t{1} << 15 : int64_t{1} << 22;
  if (tensor.numel() <= budget) return static_cast<void>(body(tensor));
  const int64_t size = tensor.size(0), slices = budget / (tensor.numel() / size);
  for (int64_t begin = 0; begin < size; begin += std::max<int64_t>(slices, 1)) {
    for_each_part(slices == 0 ? tensor.select(0, begin) : tensor.slice(0, begin, begin + slices),
                  body);
  }
}

// A contiguous float64 copy.
inline at::Tensor widened(const at::Tensor& part) {
  return part.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

}  // namespace assay::grads
