#pragma once

#include "assay/logits/parts.h"

namespace assay::logits {

// The derivative of each row's log-prob in its hidden state, W[label] - sum of p W, gathered while
// the forward pass goes through the parts. A backward pass that wants nothing else then needs no
// logits. As in flash attention, the sum is scaled down whenever a part has a new maximum. The
// label stays out of it, so that nothing cancels when it has nearly all the probability.
class LogprobSlopes {
 public:
  LogprobSlopes(const RowsInParts& rows, const at::Tensor& hidden, at::Tensor weight);

  // Overwrites the part.
  void add(const at::Tensor& part, int64_t first, const at::Tensor& its_summaries);

  // In the dtype of the summaries. What an ignored or masked row has is not to be used.
  at::Tensor finish(const RowsInParts::Whole& whole);

 private:
  const RowsInParts& rows_;
  at::Tensor weight_;
  at::Tensor sum_;
  at::Tensor peaks_;     // For each row, the summary of its largest logit so far, alone.
  at::Tensor upstream_;  // With which the backward kernel makes the terms of the sum.
};

}  // namespace assay::logits
