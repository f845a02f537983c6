#include "assay/logits/parts.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <limits>

#include "assay/logits/kernel.h"

namespace assay::logits {
namespace {

using at::Tensor;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kIgnored = -1, kBad = -2;

}  // namespace

RowsInParts::RowsInParts(Request request, int64_t vocabulary) : request_(std::move(request)) {
  if (!request_.labels.defined()) return;
  const Tensor& labels = request_.labels = request_.labels.to(at::kLong);
  ignored_ =
      request_.ignore_index ? labels == *request_.ignore_index : at::zeros_like(labels, at::kBool);
  bad_ = (labels < 0) | (labels >= vocabulary);
}

Tensor RowsInParts::summarize(const Tensor& part, int64_t first) const {
  Request request = request_;
  request.logits = part;
  const Tensor summaries = logits::summarize(request);
  Tensor label_logits = at::zeros_like(summaries.narrow(-1, 0, 1));
  if (const int64_t width = part.size(-1); width == 0) {
    summaries.select(-1, 0).fill_(-kInfinity);
  } else if (request.labels.defined()) {
    const Tensor wanted = request.labels.unsqueeze(-1) - first, column = wanted.clamp(0, width - 1);
    label_logits = at::where(column == wanted, part.gather(-1, column), label_logits);
  }
  return at::cat({summaries, label_logits}, -1);
}

// This is `merge` of row_summary.h, on tensors.
RowsInParts::Whole RowsInParts::merge(const Tensor& parts) const {
  const auto columns = parts.to(at::kDouble).unbind(-1);
  const Tensor &max = columns[0], empty = max == -kInfinity;
  const auto [top, peak] = max.max(0, true);
  const Tensor shift = ((max - top) * request_.scale).clamp_min_(-1000), factor = shift.exp();
  const Tensor own_rest = columns[1].masked_fill(empty, 0), mass = factor * (own_rest + 1);
  // In a row of only -inf the shifts are NaN, and through this so is everything else.
  const Tensor rest = mass.scatter(0, peak, (own_rest * factor).gather(0, peak)).sum(0);
  const Tensor weighted = (factor * columns[2].masked_fill(empty, 0) + mass * shift).sum(0);

  const Tensor log_total = rest.log1p();
  Whole whole{.summaries = at::stack({top[0], rest, weighted}, -1).to(parts.scalar_type())};
  whole.stats.entropy = (log_total - weighted / (rest + 1)).to(request_.dtype);
  if (request_.labels.defined()) {
    whole.stats.logprobs = ((columns[3].sum(0) - top[0]) * request_.scale - log_total)
                               .masked_fill_(bad_, std::numeric_limits<double>::quiet_NaN())
                               .masked_fill_(ignored_, 0)
                               .to(request_.dtype);
  }
  return whole;
}

Tensor RowsInParts::differentiate(const Tensor& part, int64_t first, const Stats& grads,
                                  const Tensor& summaries) const {
  Request request = request_;
  request.logits = part;
  request.labels = Tensor();
  if (grads.logprobs.defined()) {
    const Tensor column = request_.labels - first;
    request.labels = column.masked_fill((column < 0) | (column >= part.size(-1)), kElsewhere)
                         .masked_fill_(bad_, kBad)
                         .masked_fill_(ignored_, kIgnored);
    request.ignore_index = kIgnored;
  }
  return logits::differentiate(request, grads, summaries);
}

void refuse_second_derivative(const char* name) {
  TORCH_CHECK_NOT_IMPLEMENTED(!c10::GradMode::is_enabled(), name,
                              ": has no second derivative, so it cannot take create_graph=True");
}

}  // namespace assay::logits
