#pragma once

#include <ATen/core/Tensor.h>

namespace assay::logits {

// Each row's logit at its label, rounded once. A matrix product errs by the size of its terms,
// however small their sum is. The gradient of other logits is weighted by their probabilities, but
// a label's is the soft cap's slope itself, which shows all of that error.
class LabelLogits {
 public:
  // `columns` are rows of the weight, or lie outside it. `bias` may be undefined.
  LabelLogits(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& bias,
              const at::Tensor& columns);

  // Into the logits of the columns from `first`.
  void write(const at::Tensor& part, int64_t first) const;

 private:
  at::Tensor columns_, values_;  // A column each. Where a value is not finite, -1 is its place.
};

}  // namespace assay::logits
