#include "assay/stats/aten_version.h"

#include <ATen/ATen.h>

#include <cmath>
#include <vector>

#include "assay/operator/chunks.h"
#include "assay/stats/moments.h"

namespace assay::stats {
namespace {

using at::Tensor;

// Seen as rows of one element, a tensor can be cut into chunks along any of its dimensions.
template <typename Body>
void in_chunks(const Tensor& first, const Tensor& second, const Body& body) {
  for_each_chunk(std::array{first.unsqueeze(-1), second.unsqueeze(-1)}, body);
}

// The moments of groups, from their weights, their means, and their variances if they have any.
Tensor pool(const Tensor& weights, const Tensor& means, const Tensor& variances = {}) {
  const Tensor count = weights.sum().masked_fill_((weights < 0).any(), NAN);
  const Tensor divisor = count.masked_fill(count == 0, 1);
  const Tensor counted = means.masked_fill(weights == 0, 0);
  const Tensor mean = (weights * counted).sum() / divisor;
  const Tensor distances = counted.sub_(mean);
  Tensor squares = (weights * distances).mul_(distances);
  if (variances.defined()) squares.addcmul_(weights, variances);
  return at::stack({count, mean, squares.sum() / divisor});
}

}  // namespace

Tensor summarize_aten(const Tensor& values, const Tensor& weights) {
  std::vector<Tensor> parts;
  in_chunks(values, weights.defined() ? weights : values.new_ones({}).expand_as(values),
            [&](const Tensor& some_values, const Tensor& some_weights) {
              parts.push_back(pool(some_weights.to(at::kDouble), some_values.to(at::kDouble)));
            });
  return at::stack(parts);
}

Tensor merge_aten(const Tensor& parts) {
  if (parts.size(0) == 1) return parts[0].clone();
  return pool(parts.select(1, 0), parts.select(1, 1), parts.select(1, 2));
}

void whiten_aten(const Tensor& values, const Tensor& parts, bool shift_mean, const Tensor& out) {
  const Tensor moments = merge_aten(parts);
  const Tensor mean = moments[1];
  const Tensor scale = (moments[2] + kVarianceEpsilon).rsqrt_();
  in_chunks(values, out, [&](const Tensor& some_values, const Tensor& some_out) {
    const Tensor whitened = (some_values.to(at::kDouble) - mean).mul_(scale);
    some_out.copy_(shift_mean ? whitened : whitened.add_(mean));
  });
  out.masked_fill_(moments[0] == 0, 0);
}

}  // namespace assay::stats
