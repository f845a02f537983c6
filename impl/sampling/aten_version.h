#pragma once

#include <ATen/core/Tensor.h>

#include "assay/sampling/cut.h"

// Top-p in plain ATen calls, for any device. `last_kept` is as the kernels write it, with a last
// dimension of 1. Rows are not empty.
namespace assay::sampling {

void top_p_aten(const at::Tensor& probabilities, const Goal& goal, double filter_value,
                const at::Tensor& filtered, const at::Tensor& last_kept);

// The result and its gradient, once the cut is known. Both can be differentiated.
at::Tensor filtered_composite(const at::Tensor& probabilities, const at::Tensor& last_kept,
                              double filter_value);
at::Tensor gradient_composite(const at::Tensor& probabilities, const at::Tensor& last_kept,
                              double filter_value, const at::Tensor& grad_filtered);

}  // namespace assay::sampling
