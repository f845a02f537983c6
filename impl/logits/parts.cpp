#include "assay/logits/parts.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <limits>

namespace assay::logits {
namespace {

using at::Tensor;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();

}  // namespace

RowsInParts::RowsInParts(Request request, int64_t vocabulary) : request_(std::move(request)) {
  request_.vocabulary = vocabulary;
  if (request_.scales.defined()) request_.scales = request_.scales.contiguous();
  if (!request_.labels.defined()) return;
  const Tensor& labels = request_.labels = request_.labels.to(at::kLong).contiguous();
  ignored_ =
      request_.ignore_index ? labels == *request_.ignore_index : at::zeros_like(labels, at::kBool);
  if (request_.scales.defined()) ignored_ = ignored_ | (request_.scales == 0);
  bad_ = (labels < 0) | (labels >= vocabulary);
}

Request RowsInParts::request_for(const Tensor& part, int64_t first) const {
  Request request = request_;
  request.logits = part;
  request.first = first;
  return request;
}

Tensor RowsInParts::summarize(const Tensor& part, int64_t first) const {
  return summarize_part(request_for(part, first));
}

Tensor RowsInParts::scaled(const Tensor& values) const {
  return request_.scales.defined() ? values * request_.scales : values * request_.scale;
}

// This is `merge` of row_summary.h, on tensors.
Tensor RowsInParts::join_unrounded(const Tensor& parts) const {
  const auto columns = parts.to(at::kDouble).unbind(-1);
  const Tensor &max = columns[0], empty = max == -kInfinity;
  const auto [top, peak] = max.max(0, true);
  const Tensor shift = scaled(max - top).masked_fill_(empty, -1000).clamp_min_(-1000),
               factor = shift.exp();
  const Tensor own_rest = columns[1].masked_fill(empty, 0), mass = factor * (own_rest + 1);
  const Tensor rest = mass.scatter(0, peak, (own_rest * factor).gather(0, peak));
  const Tensor weighted = factor * columns[2].masked_fill(empty, 0) + mass * shift;
  const Tensor sums = folded(at::stack({rest, weighted, columns[3]}, -1), 0);
  return at::cat({top.unsqueeze(-1), sums}, -1)[0];
}

Tensor RowsInParts::join(const Tensor& parts) const {
  return join_unrounded(parts).to(parts.scalar_type());
}

RowsInParts::Whole RowsInParts::merge(const Tensor& parts) const {
  const Tensor joined = join_unrounded(parts);
  const auto columns = joined.unbind(-1);
  const Tensor &top = columns[0], rest = columns[1].masked_fill_(top == -kInfinity, kNotANumber);
  const Tensor log_total = rest.log1p();
  Whole whole{.summaries = joined.narrow(-1, 0, 3).to(parts.scalar_type()).contiguous()};
  whole.stats.entropy = (log_total - columns[2] / (rest + 1)).to(request_.dtype);
  if (request_.scales.defined()) whole.stats.entropy.masked_fill_(request_.scales == 0, 0);
  if (!request_.labels.defined()) return whole;

  Tensor label = whole.label_logits = columns[3];
  if (request_.gain != 0) {  // The maximum of one logit is its capped value, to the bit.
    const Tensor alone = label.unsqueeze(-1).to(parts.scalar_type());
    label = logits::summarize({.logits = alone, .gain = request_.gain}).select(-1, 0);
  }
  whole.stats.logprobs = (scaled(label - top) - log_total)
                             .masked_fill_(bad_, kNotANumber)
                             .masked_fill_(ignored_, 0)
                             .to(request_.dtype);
  return whole;
}

Tensor RowsInParts::differentiate(const Tensor& part, int64_t first, const Stats& grads,
                                  const Tensor& summaries) const {
  Request request = request_for(part, first);
  if (!grads.logprobs.defined()) request.labels = Tensor();
  return logits::differentiate(request, grads, summaries);
}

Tensor folded(Tensor values, int64_t dim, int64_t length) {
  for (int64_t size = values.size(dim); size > length; size -= size / 2) {
    const Tensor last = values.narrow(dim, size - size / 2, size / 2);
    const Tensor sums = values.narrow(dim, 0, size / 2) + last;
    values = size % 2 == 0 ? sums : at::cat({sums, values.narrow(dim, size / 2, 1)}, dim);
  }
  return values;
}

void refuse_second_derivative(const char* name) {
  TORCH_CHECK_NOT_IMPLEMENTED(!c10::GradMode::is_enabled(), name,
                              ": has no second derivative, so it cannot take create_graph=True");
}

}  // namespace assay::logits
