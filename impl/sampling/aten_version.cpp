#include "assay/sampling/aten_version.h"

#include <ATen/ATen.h>

#include <array>
#include <cmath>

#include "assay/operator/chunks.h"
#include "assay/sampling/kernel.h"

namespace assay::sampling {
namespace {

using at::Tensor;

Tensor find_last_kept(const Tensor& probabilities, const Goal& goal) {
  const auto [sorted, columns] = probabilities.sort(/*stable=*/true, -1, /*descending=*/true);
  const Tensor short_of_goal = sorted.cumsum(-1, at::kDouble) < goal.mass;
  const Tensor rank = short_of_goal.sum(-1, true).clamp_(goal.count - 1, sorted.size(-1) - 1);
  const Tensor good = ((sorted >= 0) & (sorted < INFINITY)).all(-1, true);
  return columns.gather(-1, rank).where(good, kBadRow);
}

// A row with its dropped tokens replaced, before it is divided by its total.
struct Filled {
  Tensor kept;
  Tensor values;
  Tensor total;

  Filled(const Tensor& probabilities, const Tensor& last_kept, double filter_value,
         at::ScalarType dtype) {
    const Tensor plain = probabilities.detach();
    const Tensor threshold = plain.gather(-1, last_kept.clamp_min(0));
    const Tensor columns = at::arange(plain.sym_size(-1), last_kept.options());
    const Tensor bad = last_kept == kBadRow;
    kept = (plain > threshold) | ((plain == threshold) & (columns <= last_kept)) | bad;
    values = probabilities.to(dtype).where(kept, filter_value);
    total = values.sum(-1, true).masked_fill(bad, NAN);
  }
};

}  // namespace

void top_p_aten(const Tensor& probabilities, const Goal& goal, double filter_value,
                const Tensor& filtered, const Tensor& last_kept) {
  for_each_chunk(std::array{probabilities, filtered, last_kept},
                 [&](const Tensor& rows, const Tensor& out, const Tensor& last) {
                   last.copy_(find_last_kept(rows, goal));
                   out.copy_(filtered_composite(rows, last, filter_value));
                 });
}

Tensor filtered_composite(const Tensor& probabilities, const Tensor& last_kept,
                          double filter_value) {
  const Filled row(probabilities, last_kept, filter_value, at::kDouble);
  return (row.values / row.total).to(probabilities.scalar_type());
}

Tensor gradient_composite(const Tensor& probabilities, const Tensor& last_kept, double filter_value,
                          const Tensor& grad_filtered) {
  const at::ScalarType wide = at::promote_types(probabilities.scalar_type(), at::kFloat);
  const Filled row(probabilities, last_kept, filter_value, wide);
  const Tensor grad = grad_filtered.to(wide);
  const Tensor mean = (grad * row.values).sum(-1, true) / row.total;
  return ((grad - mean) / row.total).where(row.kept, 0).to(probabilities.scalar_type());
}

}  // namespace assay::sampling
