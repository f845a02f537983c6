#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace assay {

// Nucleus filtering over the last dimension. Despite its name, `logits` holds probabilities. From
// the most probable token down, and from the lower index among equals, a token is kept while those
// before it sum to less than `topp`, or while it is in the slice [:min_topk]. The others become
// `filter_value`, and the row is divided by its sum. It is differentiable, and is also the operator
// assay::top_p_logits.
//
// `topp >= 1` keeps everything, and `topp <= 0` returns a copy, unchecked. A negative or non-finite
// probability throws c10::ValueError on the CPU, and makes its row NaN elsewhere.
at::Tensor top_p_logits(const at::Tensor& logits, double topp = 0.9, double filter_value = 0,
                        std::optional<int64_t> min_topk = 1);

}  // namespace assay
