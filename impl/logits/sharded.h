#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include "assay/collective/collective.h"
#include "assay/logits/logits.h"

namespace assay {

// The columns of the logits that this rank has. The ranks of `group` have the same rows.
struct VocabularyShard {
  at::Tensor logits;
  int64_t first = 0;
  int64_t vocabulary = 0;
  Group group;
  at::Tensor owner;  // Optional: a wrapper of these logits, whose version changes with theirs.
};

// token_stats of the whole rows, the same on every rank, with one collective of four values a row.
// With undefined labels the log-probs are undefined. Every rank must give the results the same
// gradient; the backward pass has no collective, and no second derivative.
std::tuple<at::Tensor, at::Tensor> sharded_token_stats(
    const VocabularyShard& shard, const at::Tensor& labels, double temperature = 1.0,
    std::optional<int64_t> ignore_index = std::nullopt,
    std::optional<at::ScalarType> dtype = std::nullopt, bool inplace_backward = false,
    const LogitOptions& options = {});

// The rows of a head that this rank has. The ranks of `group` have the same hidden states.
struct HeadShard {
  at::Tensor weight;
  std::optional<at::Tensor> bias;
  int64_t first = 0;
  int64_t vocabulary = 0;
  Group group;
};

// token_stats_from_hidden of the whole head, which is never gathered. The forward pass is as above.
// The backward pass has one collective, which sums the hidden states' gradient before it is
// rounded.
std::tuple<at::Tensor, at::Tensor> sharded_token_stats_from_hidden(
    const at::Tensor& hidden, const HeadShard& shard, const at::Tensor& labels,
    double temperature = 1.0, std::optional<int64_t> ignore_index = std::nullopt,
    std::optional<at::ScalarType> dtype = std::nullopt, const LogitOptions& options = {});

}  // namespace assay
