#include "bench/worker/verify/exact.h"

namespace assay::bench {
namespace {

std::int64_t bytes_of(const Observation& observation) {
  std::int64_t bytes = 0;
  for (const Leaf& leaf : observation) {
    for (const at::Tensor* tensor : {&leaf.values, &leaf.terms}) {
      if (tensor->defined()) bytes += std::min(tensor->nbytes(), tensor->storage().nbytes());
    }
  }
  return bytes;
}

}  // namespace

ExactResults::ExactResults(const Worker& worker, const Task& task) : worker_(worker), task_(task) {
  if (task.spec.raises) sampled_ = kept_[0] = observe_exception(task.spec.raises);
}

void ExactResults::add(int variant, const Inputs& inputs) {
  const auto has_room = [&] {
    // On ranks an exact version makes collectives, so no rank could repeat it by itself.
    return worker_.job.grouped ||
           bytes_each_ * (std::ssize(kept_) + 1) <= worker_.device.total_bytes() / 4;
  };
  if (!function_ || (variant != 0 && !has_room())) return;
  Observation result = observe(inputs.apply(function_));
  if (variant == 0) {
    sampled_ = sample(result);
    bytes_each_ = bytes_of(result);
  }
  if (has_room()) {
    kept_[variant] = std::move(result);
  } else {
    result.clear();
    worker_.device.release_cached_memory();
  }
}

Comparison ExactResults::compare(const Observation& result, int variant,
                                 const Margin& margin) const {
  if (kept_.contains(variant)) return bench::compare(result, kept_.at(variant), margin);
  Observation exact = observe(Inputs(worker_, task_, variant).apply(function_));
  Comparison found = bench::compare(result, exact, margin);
  // Smaller tensors would be cut out of these blocks, and leave no room for the next such result.
  exact.clear();
  worker_.device.release_cached_memory();
  return found;
}

}  // namespace assay::bench
