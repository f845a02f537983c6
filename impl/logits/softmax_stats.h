#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

// The one operation behind all of logits.h.
namespace assay::logits {

// Validated inputs.
struct Request {
  at::Tensor logits;
  at::Tensor labels;  // One for each row, or undefined when no log-probs are wanted.
  at::ScalarType dtype = at::kFloat;
  double scale = 1;  // 1 / temperature.
  std::optional<int64_t> ignore_index;
  bool with_entropy = false;
  bool refuse_nan = false;  // Whether a NaN entropy throws, on the CPU.

  at::ScalarType accumulation_dtype() const {
    return dtype == at::kDouble || logits.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  }
};

// The results, or their gradients. One that is not wanted is not to be read; an undefined gradient
// stands for zeros.
struct Stats {
  at::Tensor logprobs;
  at::Tensor entropy;
};

// Goes through the dispatcher, so that autograd and torch.compile see one operator.
Stats softmax_stats(const Request& request);

}  // namespace assay::logits
