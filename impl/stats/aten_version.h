#pragma once

#include <ATen/core/Tensor.h>

// The kernels of kernel.h in plain ATen. A row of `parts` is a Moments, in float64.
namespace assay::stats {

// `weights` is undefined, or has the shape of `values`.
at::Tensor summarize_aten(const at::Tensor& values, const at::Tensor& weights);
at::Tensor merge_aten(const at::Tensor& parts);
void whiten_aten(const at::Tensor& values, const at::Tensor& parts, bool shift_mean,
                 const at::Tensor& out);

}  // namespace assay::stats
