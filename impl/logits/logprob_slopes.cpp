#include "assay/logits/logprob_slopes.h"

#include <ATen/ATen.h>

#include <limits>

#include "assay/logits/products.h"

namespace assay::logits {

LogprobSlopes::LogprobSlopes(const RowsInParts& rows, const at::Tensor& hidden, at::Tensor weight)
    : rows_(rows), weight_(std::move(weight)) {
  const Request request = rows.request_for(hidden, 0);
  const at::ScalarType wide = request.accumulation_dtype();
  sum_ = hidden.new_zeros(hidden.sizes(), wide);
  peaks_ = hidden.new_zeros({hidden.size(0), 3}, wide);
  peaks_.select(1, 0).fill_(wide == at::kDouble ? std::numeric_limits<double>::lowest()
                                                : std::numeric_limits<float>::lowest());
  upstream_ = hidden.new_ones({hidden.size(0)}, wide);
  if (hidden.scalar_type() != at::kHalf) return;
  // The largest term is put at the top of float16's range, so that few underflow.
  const at::Tensor largest = rows.scaled(upstream_ * (request.gain == 0 ? 1 : request.gain));
  upstream_ = (largest.reciprocal() * 0x1p15).to(wide);
}

void LogprobSlopes::add(const at::Tensor& part, int64_t first, const at::Tensor& its_summaries) {
  const at::Tensor peak = peaks_.select(1, 0), raised = peak.maximum(its_summaries.select(1, 0));
  sum_ *= rows_.scaled(peak - raised).exp_().to(sum_.scalar_type()).unsqueeze(1);
  peak.copy_(raised);

  Request request = rows_.request_for(part, first);
  request.dtype = sum_.scalar_type();
  request.inplace_backward = request.skips_label = true;
  add_product(sum_, differentiate(request, {upstream_}, peaks_),
              weight_.narrow(0, first, part.size(1)));
}

at::Tensor LogprobSlopes::finish(const RowsInParts::Whole& whole) {
  const at::ScalarType wide = sum_.scalar_type();
  const Request all = rows_.request_for(sum_, 0);
  const at::Tensor at_label = differentiate({.logits = whole.label_logits.to(wide).unsqueeze(1),
                                             .labels = at::zeros_like(all.labels),
                                             .dtype = wide,
                                             .scale = all.scale,
                                             .scales = all.scales,
                                             .gain = all.gain},
                                            {at::ones_like(upstream_)}, whole.summaries);
  sum_ /= (upstream_ * (whole.summaries.select(1, 1) + 1)).unsqueeze(1);
  return sum_.addcmul_(at_label, weight_.index_select(0, all.labels.clamp(0, weight_.size(0) - 1)));
}

}  // namespace assay::logits
