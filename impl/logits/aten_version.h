#pragma once

#include <ATen/core/Tensor.h>

#include "assay/logits/softmax_stats.h"

namespace assay::logits {

// The two passes in plain ATen, for any device, a chunk of rows at a time. They fill tensors that
// the caller allocated. `summaries` is a RowSummary for each row, as a last dimension of 3.
void forward_aten(const Request& request, const Stats& stats, const at::Tensor& summaries);
void backward_aten(const Request& request, const Stats& grads, const at::Tensor& summaries,
                   const at::Tensor& grad_logits);

// The same in calls that autograd can differentiate again. These hold whole softmaxes in memory.
Stats forward_composite(const Request& request);
at::Tensor backward_composite(const Request& request, const Stats& grads);

// Adds a part's fourth column to the three of its summaries.
at::Tensor with_label_logits(const Request& request, const at::Tensor& summaries);

}  // namespace assay::logits
