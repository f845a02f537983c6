#pragma once

#include <array>

#include "assay/collective/collective.h"
#include "assay/logits/logits.h"
#include "assay/logits/parts.h"

// The two passes from hidden states, on real tensors and with no autograd.
namespace assay::logits {

inline constexpr const char* kFromHidden = "token_stats_from_hidden";

// The logits linear(hidden, weight, bias). `hidden` is a matrix, and `bias` may be undefined.
struct Head {
  at::Tensor hidden, weight, bias;
  // The weight is the rows from `first` of the vocabulary. The ranks of `group` have the others.
  int64_t vocabulary = 0, first = 0;
  Group group;
};

// How many rows are to be multiplied, as the host knows it, or else one of these.
inline constexpr int64_t kNoMask = -1;
inline constexpr int64_t kCaptured = -2;  // A graph cannot wait, so all rows are multiplied.
inline constexpr int64_t kTraced = -3;    // Each pass counts for itself, once there are values.

// It waits for the device.
int64_t count_unmasked(const at::Tensor& scales);

struct HeadSummary {
  Stats stats;
  at::Tensor summaries;
  at::Tensor slopes;  // Those of logprob_slopes.h, if they were asked for.
};

// The request has no logits. Its labels and scales have one dimension. Slopes need a whole head.
HeadSummary summarize_head(const Head& head, const Request& request, int64_t unmasked,
                           bool with_slopes = false);

// Of the hidden states, the weight and the bias. One that is not wanted is an empty tensor.
using HeadGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
HeadGradients allocate_gradients(const Head& head, std::array<bool, 3> wanted);
HeadGradients differentiate_head(const Head& head, const Request& request, int64_t unmasked,
                                 const Stats& grads, const at::Tensor& summaries,
                                 std::array<bool, 3> wanted);

// Checks a user's arguments, casts them as autocast asks, and flattens the rows.
std::pair<Head, Request> head_request(const at::Tensor& hidden, const at::Tensor& weight,
                                      const at::Tensor& labels,
                                      const std::optional<at::Tensor>& bias, double temperature,
                                      std::optional<int64_t> ignore_index,
                                      std::optional<at::ScalarType> dtype,
                                      const LogitOptions& options);

}  // namespace assay::logits
