#include <ATen/ATen.h>

#include "assay/grads/batches.h"
#include "assay/grads/grads.h"

namespace assay {
namespace {

using at::Tensor;

// Repeated indices are merged first, so that each total is rounded once.
void scale(c10::ArrayRef<Gradient> gradients, double factor) {
  const at::NoGradGuard no_grad;
  grads::Batches all;
  std::vector<std::pair<Tensor, Tensor>> merged;
  for (const Gradient& gradient : gradients) {
    const Tensor& local = gradient.local;
    const bool repeats = grads::may_repeat_indices(local);
    all.add(grads::numbers_of(repeats ? merged.emplace_back(local, grads::totals_of(local)).second
                                      : local));
  }
  all.scale(factor);
  for (const auto& [local, totals] : merged) local.copy_(totals);
}

}  // namespace

double clip_grad_norm(c10::ArrayRef<Gradient> gradients, double max_norm, const Group& group) {
  const double norm = grad_norm(gradients, group);
  if (norm > max_norm && norm > 0) scale(gradients, max_norm / norm);
  return norm;
}

}  // namespace assay
