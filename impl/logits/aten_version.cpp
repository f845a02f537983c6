#include "assay/logits/aten_version.h"

#include <ATen/ATen.h>

#include <limits>

#include "assay/logits/parts.h"
#include "assay/operator/chunks.h"

// Per-row tensors here keep a last dimension of 1, so that they broadcast against the logits.
namespace assay::logits {
namespace {

using at::Tensor;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// exp of this is 0 even in float64. Clamping to it makes exp(d) * d be 0, not NaN, at -inf.
constexpr double kWeightless = -1000;

Tensor masked_rows(const Request& request) { return request.scales.unsqueeze(-1) == 0; }

struct Labels {
  explicit Labels(const Request& request) {
    const Tensor labels = request.labels.unsqueeze(-1).to(at::kLong);
    const Tensor own = request.first == 0 ? labels : labels - request.first;
    column = own.clamp(0).clamp_max(request.logits.sym_size(-1) - 1);
    ignored =
        request.ignore_index ? labels == *request.ignore_index : at::zeros_like(labels, at::kBool);
    if (request.scales.defined()) ignored = ignored | masked_rows(request);
    absent = column != own;
    bad = request.vocabulary == 0 ? absent : (labels < 0) | (labels >= request.vocabulary);
  }

  // The rule for a log-prob and for its gradient alike.
  Tensor apply(const Tensor& values) const {
    return values.masked_fill(bad, kNaN).masked_fill(ignored, 0);
  }

  Tensor column;  // Always among the logits.
  Tensor ignored;
  Tensor absent;  // From the logits, which may be a part.
  Tensor bad;
};

// Logits in the accumulation dtype, after the soft cap if there is one.
Tensor capped(const Request& request, const Tensor& logits) {
  const Tensor wide = logits.to(request.accumulation_dtype());
  return request.gain == 0 ? wide : (wide * request.gain).tanh();
}

Tensor through_cap(const Request& request, const Tensor& logits, const Tensor& grad) {
  if (request.gain == 0) return grad;
  // 1 - tanh^2 would cancel where the cap is reached.
  const Tensor size = (logits.to(grad.scalar_type()) * request.gain).abs();
  return grad * ((size * -2).exp() * (size.tanh() + 1).square() * request.gain);
}

// A value for each row, even where they share one.
Tensor scales_of(const Request& request) {
  const at::ScalarType dtype = request.accumulation_dtype();
  if (request.scales.defined()) return request.scales.unsqueeze(-1).to(dtype);
  const Tensor column = request.logits.slice(-1, 0, 1);
  return at::full({}, request.scale, column.options().dtype(dtype))
      .expand_symint(column.sym_sizes());
}

Tensor shifted(const Request& request, const Tensor& values, const Tensor& max,
               const Tensor& scales) {
  Tensor difference = values - max;
  return request.scale == 1 && !request.scales.defined() ? difference : difference.mul_(scales);
}

// A CPU sums each short row by itself. Other sums of Torch's have an order that depends on the
// batch.
Tensor row_sums(const Tensor& values) {
  return folded(values, -1, values.is_cpu() ? (1 << 15) - 1 : 1).sum(-1, true);
}

Tensor per_row_gradient(const Request& request, const Tensor& grad) {
  if (grad.defined()) return grad.unsqueeze(-1).to(request.accumulation_dtype());
  return at::zeros_like(request.logits.slice(-1, 0, 1), request.accumulation_dtype());
}

// A NaN in a masked row would reach that row's gradient.
Request without_masked_rows(Request request) {
  if (request.scales.defined())
    request.logits = request.logits.masked_fill(masked_rows(request), 0);
  return request;
}

Tensor log_probabilities(const Request& request) {
  const Tensor values = capped(request, request.logits);
  const Tensor below = shifted(request, values, values.detach().amax(-1, true), scales_of(request));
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
  const Tensor scales = scales_of(request);
  for_each_chunk<3>({request.logits, summaries, scales},
                    [&](const Tensor& chunk, const Tensor& summary, const Tensor& scale) {
                      const Tensor logits = capped(request, chunk).contiguous();
                      const auto [peak, peak_column] = logits.max(-1, true);
                      const Tensor below =
                          shifted(request, logits, peak, scale).clamp_min_(kWeightless);
                      const Tensor weights = below.exp().scatter_(-1, peak_column, 0);
                      summary.narrow(-1, 0, 1).copy_(peak);
                      summary.narrow(-1, 1, 1).copy_(row_sums(weights));
                      if (request.with_entropy)
                        summary.narrow(-1, 2, 1).copy_(row_sums(weights.mul_(below)));
                    });
  rest.masked_fill_(~max.isfinite(), kNaN);

  const Tensor log_total = rest.log1p();
  if (request.with_entropy) stats.entropy.unsqueeze(-1).copy_(log_total - weighted / (rest + 1));
  if (request.with_entropy && request.scales.defined()) {
    stats.entropy.unsqueeze(-1).masked_fill_(masked_rows(request), 0);
  }
  if (request.labels.defined()) {
    const Labels labels(request);
    const Tensor label = capped(request, request.logits.gather(-1, labels.column));
    const Tensor below = shifted(request, label, max, scales);
    stats.logprobs.unsqueeze(-1).copy_(labels.apply(below - log_total));
  }
}

Tensor with_label_logits(const Request& request, const Tensor& summaries) {
  Tensor label_logits = at::zeros_like(summaries.narrow(-1, 0, 1));
  if (request.logits.size(-1) == 0) {
    summaries.select(-1, 0).fill_(-std::numeric_limits<double>::infinity());
  } else if (request.labels.defined()) {
    const Labels labels(request);
    label_logits = at::where(labels.absent, label_logits, request.logits.gather(-1, labels.column));
  }
  return at::cat({summaries, label_logits}, -1);
}

// This is row_gradient of row_summary.h, on tensors.
void backward_aten(const Request& request, const Stats& grads, const Tensor& summaries,
                   const Tensor& grad_logits) {
  const Tensor max = summaries.narrow(-1, 0, 1);
  const Tensor rest = summaries.narrow(-1, 1, 1);
  const Tensor mean = summaries.narrow(-1, 2, 1) / (rest + 1);
  const Tensor scales = scales_of(request), unit = scales / (rest + 1);
  const Tensor grad_entropy = per_row_gradient(request, grads.entropy);
  Tensor grad_logprobs = per_row_gradient(request, grads.logprobs);
  std::optional<Labels> labels;
  if (grads.logprobs.defined()) grad_logprobs = labels.emplace(request).apply(grad_logprobs);

  for_each_chunk<6>(
      {request.logits, max, scales, (grad_entropy * mean - grad_logprobs) * unit,
       -grad_entropy * unit, grad_logits},
      [&](const Tensor& logits, const Tensor& peak, const Tensor& scale, const Tensor& offset,
          const Tensor& slope, const Tensor& out) {
        const Tensor below =
            shifted(request, capped(request, logits), peak, scale).clamp_min_(kWeightless);
        const Tensor weights = below.exp();
        out.copy_(through_cap(request, logits, below.mul_(slope).add_(offset).mul_(weights)));
      });
  if (labels) {
    const Tensor label = request.logits.gather(-1, labels->column);
    const Tensor below =
        shifted(request, capped(request, label), max, scales).clamp_min_(kWeightless);
    const Tensor at_label = through_cap(
        request, label,
        (grad_logprobs * (rest - below.expm1()) - grad_entropy * below.exp() * (below - mean)) *
            unit);
    if (request.skips_label) at_label.zero_();
    grad_logits.scatter_(-1, labels->column,
                         at::where(labels->absent, grad_logits.gather(-1, labels->column),
                                   at_label.to(grad_logits.scalar_type())));
    if (request.ignore_index) grad_logits.masked_fill_(labels->ignored & (grad_entropy == 0), 0);
  }
  if (request.scales.defined()) grad_logits.masked_fill_(masked_rows(request), 0);
}

Stats forward_composite(const Request& given) {
  const Request request = without_masked_rows(given);
  Stats stats;
  if (request.with_entropy) {
    stats.entropy = entropy_of(log_probabilities(request)).squeeze(-1).to(request.dtype);
    if (request.scales.defined()) stats.entropy = stats.entropy.masked_fill(request.scales == 0, 0);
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

Tensor backward_composite(const Request& given, const Stats& grads) {
  const Request request = without_masked_rows(given);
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
  if (request.scales.defined()) grad = grad.masked_fill(masked_rows(request), 0);
  return through_cap(request, request.logits, grad * scales_of(request))
      .to(request.logits.scalar_type());
}

}  // namespace assay::logits
