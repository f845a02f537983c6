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

  struct Whole {
    Stats stats;
    at::Tensor summaries;
  };
  // From the summaries of all parts, stacked.
  Whole merge(const at::Tensor& parts) const;

  at::Tensor differentiate(const at::Tensor& part, int64_t first, const Stats& grads,
                           const at::Tensor& summaries) const;

 private:
  Request request_;
  at::Tensor ignored_, bad_;
};

// For a backward pass that is not itself differentiable.
void refuse_second_derivative(const char* name);

}  // namespace assay::logits
