#pragma once

#include <ATen/core/Tensor.h>

#include "assay/collective/collective.h"

// GRPO's advantages: (reward - mean) / (std + eps) within each group, in the rewards' shape. A
// group of one, or of equal rewards, gives zeros. There is no gradient. Groups may span `ranks`,
// whose batches may be unequal or empty. Then the host waits for the device once.
namespace assay {

struct AdvantageOptions {
  double eps = 1e-4;
  double correction = 1;  // As in torch.std, from 0 to 1.
  bool scale = true;      // Without it, only the mean is subtracted.
};

// A group is `size` rewards in a row, with the ranks' in rank order. It makes one collective.
at::Tensor group_advantages(const at::Tensor& rewards, int64_t size,
                            const AdvantageOptions& options = {}, const Group& ranks = {});

// A group is the rewards with one id, on any rank. It makes two collectives.
at::Tensor group_advantages(const at::Tensor& rewards, const at::Tensor& ids,
                            const AdvantageOptions& options = {}, const Group& ranks = {});

}  // namespace assay
