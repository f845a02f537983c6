#pragma once

#include "assay/logits/softmax_stats.h"

namespace assay::logits {

// Rows whose logits are never whole: each rank, or each step of a loop, has some of the columns.
// Nothing here is recorded by autograd.
class RowsInParts {
 public:
  // The request's labels are columns of the whole vocabulary. Its logits are not used.
  RowsInParts(Request request, int64_t vocabulary);

  // For each row of the columns from `first`: its summary, then its label's logit or else 0.
  at::Tensor summarize(const at::Tensor& part, int64_t first) const;

  // The summaries of several parts, stacked, as that of one.
  at::Tensor join(const at::Tensor& parts) const;

  struct Whole {
    Stats stats;
    at::Tensor summaries, label_logits;
  };
  // From the summaries of all parts, stacked.
  Whole merge(const at::Tensor& parts) const;

  at::Tensor differentiate(const at::Tensor& part, int64_t first, const Stats& grads,
                           const at::Tensor& summaries) const;

  Request request_for(const at::Tensor& part, int64_t first) const;

  // A value for each row, over its temperature.
  at::Tensor scaled(const at::Tensor& values) const;

 private:
  at::Tensor join_unrounded(const at::Tensor& parts) const;

  Request request_;
  at::Tensor ignored_, bad_;
};

// Adds the last half of a dimension to the first, until at most `length` is left. Unlike Torch's
// sums, that has an order which depends on nothing but that dimension.
at::Tensor folded(at::Tensor values, int64_t dim, int64_t length = 1);

// For a backward pass that is not itself differentiable.
void refuse_second_derivative(const char* name);

}  // namespace assay::logits
