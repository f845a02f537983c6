#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <tuple>

// Statistics of the softmax over the last dimension, from one read of the logits. All are
// differentiable, and are also the operators assay::NAME. `dtype` is the result's; by default it is
// that of the logits, or float32 under an accelerator's autocast. `inplace_backward` lets the
// backward pass write the gradient over contiguous logits.
namespace assay {

// More that can be said of the logits x, which stand for softcap * tanh(logit_scale * x / softcap).
// The tensors are broadcast against the labels, and get no gradient.
struct LogitOptions {
  double logit_scale = 1;
  std::optional<double> softcap;
  // Each row's own, which multiplies the common one. One out of range throws on the CPU, and gives
  // NaN elsewhere.
  at::Tensor temperatures;
  // A row under a 0 gives zeros and no gradient. Its logits, label and temperature may be anything.
  at::Tensor mask;
};

// The entropy of each row, in nats. `chunk_size` is checked, and has no effect on the result.
at::Tensor entropy_from_logits(const at::Tensor& logits, int64_t chunk_size = 1,
                               std::optional<at::ScalarType> dtype = std::nullopt,
                               bool inplace_backward = false);

// The log-prob of each label. The labels may be fewer than the rows in any dimension. One equal to
// `ignore_index` gives 0 and no gradient. Any other outside the vocabulary throws on the CPU, and
// gives NaN elsewhere.
at::Tensor logprobs_from_logits(const at::Tensor& logits, const at::Tensor& labels,
                                std::optional<int64_t> ignore_index = std::nullopt,
                                std::optional<at::ScalarType> dtype = std::nullopt,
                                bool inplace_backward = false);

// The entropies in the shape (bsz, -1). A row that is no distribution, because it has a NaN, a +inf
// or only -inf, throws c10::ValueError on the CPU, and gives NaN elsewhere.
at::Tensor get_category_distribution_entropy(c10::SymInt bsz, const at::Tensor& logits,
                                             std::optional<at::ScalarType> dtype = std::nullopt);

// Log-probs and entropy of logits / temperature, both in the shape of the labels. `ignore_index`
// does not affect the entropy.
std::tuple<at::Tensor, at::Tensor> token_stats(const at::Tensor& logits, const at::Tensor& labels,
                                               double temperature = 1.0,
                                               std::optional<int64_t> ignore_index = std::nullopt,
                                               std::optional<at::ScalarType> dtype = std::nullopt,
                                               bool inplace_backward = false,
                                               const LogitOptions& options = {});

// token_stats of linear(hidden, weight, bias), which holds only a few columns of the logits at a
// time, and computes them again for the gradient. It has no second derivative. With a mask it waits
// for the device once, unless a graph is being captured.
std::tuple<at::Tensor, at::Tensor> token_stats_from_hidden(
    const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& labels,
    const std::optional<at::Tensor>& bias = std::nullopt, double temperature = 1.0,
    std::optional<int64_t> ignore_index = std::nullopt,
    std::optional<at::ScalarType> dtype = std::nullopt, const LogitOptions& options = {});

}  // namespace assay
