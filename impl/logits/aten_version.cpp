#include "assay/logits/aten_version.h"

#include <ATen/ATen.h>

#include <limits>

#include "assay/logits/kernel.h"
#include "assay/operator/chunks.h"

// Per-row tensors here keep a last dimension of 1, so that they broadcast against the logits.
namespace assay::logits {
namespace {

using at::Tensor;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// exp of this is 0 even in float64. Clamping to it makes exp(d) * d be 0, not NaN, at -inf.
constexpr double kWeightless = -1000;

struct Labels {
  explicit Labels(const Request& request) {
    const Tensor labels = request.labels.unsqueeze(-1).to(at::kLong);
    column = labels.clamp(0).clamp_max(request.logits.sym_size(-1) - 1);
    ignored =
        request.ignore_index ? labels == *request.ignore_index : at::zeros_like(labels, at::kBool);
    bad = column != labels;
  }

  // The rule for a log-prob and for its gradient alike.
  Tensor apply(const Tensor& values) const {
    return values.masked_fill(bad, kNaN).masked_fill(ignored, 0);
  }

  Tensor column;  // Always within the vocabulary.
  Tensor ignored;
  Tensor bad;
};

Tensor shifted(const Tensor& logits, const Tensor& max, double scale) {
  Tensor difference = logits.to(max.scalar_type()) - max;
  return scale == 1 ? difference : difference.mul_(scale);
}

Tensor per_row_gradient(const Request& request, const Tensor& grad) {
  if (grad.defined()) return grad.unsqueeze(-1).to(request.accumulation_dtype());
  return at::zeros_like(request.logits.slice(-1, 0, 1), request.accumulation_dtype());
}

Tensor log_probabilities(const Request& request) {
  const Tensor max = request.logits.detach().amax(-1, true).to(request.accumulation_dtype());
  const Tensor below = shifted(request.logits, max, request.scale);
  return below - below.exp().sum(-1, true).log();
}

Tensor entropy_of(const Tensor& logp) {
  return -(logp.exp() * logp.clamp_min(kWeightless)).sum(-1, true);
}

}  // namespace

void forward_aten(const Request& request, const Stats& stats, const Tensor& summaries) {
  const Tensor max = summaries.narrow(-1, 0, 1);
  const Tensor rest = summaries.narrow(-1, 1, 1);
  const Tensor weighted = summaries.narrow(-1, 2, 1).zero_();
  for_each_chunk<2>({request.logits, summaries}, [&](const Tensor& chunk, const Tensor& summary) {
    const Tensor logits = chunk.to(summary.scalar_type()).contiguous();
    const auto [peak, peak_column] = logits.max(-1, true);
    const Tensor below = shifted(logits, peak, request.scale).clamp_min_(kWeightless);
    const Tensor weights = below.exp().scatter_(-1, peak_column, 0);
    summary.narrow(-1, 0, 1).copy_(peak);
    summary.narrow(-1, 1, 1).copy_(weights.sum(-1, true));
    if (request.with_entropy) summary.narrow(-1, 2, 1).copy_(weights.mul_(below).sum(-1, true));
  });
  rest.masked_fill_(~max.isfinite(), kNaN);

  const Tensor log_total = rest.log1p();
  if (request.with_entropy) stats.entropy.unsqueeze(-1).copy_(log_total - weighted / (rest + 1));
  if (request.labels.defined()) {
    const Labels labels(request);
    const Tensor below = shifted(request.logits.gather(-1, labels.column), max, request.scale);
    stats.logprobs.unsqueeze(-1).copy_(labels.apply(below - log_total));
  }
}

// This is row_gradient of row_summary.h, on tensors.
void backward_aten(const Request& request, const Stats& grads, const Tensor& summaries,
                   const Tensor& grad_logits) {
  const Tensor max = summaries.narrow(-1, 0, 1);
  const Tensor rest = summaries.narrow(-1, 1, 1);
  const Tensor mean = summaries.narrow(-1, 2, 1) / (rest + 1);
  const Tensor unit = request.scale / (rest + 1);
  const Tensor grad_entropy = per_row_gradient(request, grads.entropy);
  Tensor grad_logprobs = per_row_gradient(request, grads.logprobs);
  std::optional<Labels> labels;
  Tensor elsewhere;
  if (grads.logprobs.defined()) {
    elsewhere = request.labels.unsqueeze(-1) == kElsewhere;
    labels.emplace(request).bad &= ~elsewhere;
    grad_logprobs = labels->apply(grad_logprobs);
  }

  for_each_chunk<5>({request.logits, max, (grad_entropy * mean - grad_logprobs) * unit,
                     -grad_entropy * unit, grad_logits},
                    [&](const Tensor& logits, const Tensor& peak, const Tensor& offset,
                        const Tensor& slope, const Tensor& out) {
                      const Tensor below =
                          shifted(logits, peak, request.scale).clamp_min_(kWeightless);
                      const Tensor weights = below.exp();
                      out.copy_(below.mul_(slope).add_(offset).mul_(weights));
                    });
  if (!labels) return;

  const Tensor below = shifted(request.logits.gather(-1, labels->column), max, request.scale)
                           .clamp_min_(kWeightless);
  const Tensor at_label =
      (grad_logprobs * (rest - below.expm1()) - grad_entropy * below.exp() * (below - mean)) * unit;
  grad_logits.scatter_(-1, labels->column,
                       at::where(elsewhere, grad_logits.gather(-1, labels->column),
                                 at_label.to(grad_logits.scalar_type())));
  if (request.ignore_index) grad_logits.masked_fill_(labels->ignored & (grad_entropy == 0), 0);
}

Stats forward_composite(const Request& request) {
  Stats stats;
  if (request.with_entropy) {
    stats.entropy = entropy_of(log_probabilities(request)).squeeze(-1).to(request.dtype);
  }
  if (request.labels.defined()) {
    const Labels labels(request);
    // A NaN in an ignored row would otherwise reach that row's gradient.
    Request counted = request;
    if (request.ignore_index) counted.logits = request.logits.masked_fill(labels.ignored, 0);
    const Tensor logp = log_probabilities(counted);
    stats.logprobs = labels.apply(logp.gather(-1, labels.column)).squeeze(-1).to(request.dtype);
  }
  return stats;
}

Tensor backward_composite(const Request& request, const Stats& grads) {
  const Tensor logp = log_probabilities(request);
  const Tensor p = logp.exp();
  const Tensor grad_entropy = per_row_gradient(request, grads.entropy);
  Tensor grad = grads.entropy.defined()
                    ? -grad_entropy * p * (logp.clamp_min(kWeightless) + entropy_of(logp))
                    : at::zeros_like(p);
  if (grads.logprobs.defined()) {
    const Labels labels(request);
    const Tensor grad_logprobs = labels.apply(per_row_gradient(request, grads.logprobs));
    grad = (grad - grad_logprobs * p).scatter_add(-1, labels.column, grad_logprobs);
    // Only the NaN is masked: elsewhere the result still has a derivative in grad_entropy.
    grad = grad.masked_fill(labels.ignored & (grad_entropy == 0) & grad.isnan(), 0);
  }
  return (grad * request.scale).to(request.logits.scalar_type());
}

}  // namespace assay::logits
