#include "assay/logits/label_logits.h"

#include <ATen/ATen.h>

#include "assay/operator/chunks.h"

namespace assay::logits {
namespace {

using at::Tensor;

// The first 25 bits of each row's total, so that products of two such rows add up exactly.
Tensor leading(const Tensor& rows) {
  const Tensor grid = rows.abs().sum(-1, true) * 0x1p28;
  return (rows + grid).sub_(grid);
}

Tensor row_dots(const Tensor& left, const Tensor& right) { return (left * right).sum(-1, true); }

}  // namespace

LabelLogits::LabelLogits(const Tensor& hidden, const Tensor& weight, const Tensor& bias,
                         const Tensor& columns) {
  const Tensor wanted = columns.unsqueeze(1), values = hidden.new_empty(wanted.sizes());
  const auto sum = [&](const Tensor& states, const Tensor& places, const Tensor& out) {
    const auto chosen = [&](const Tensor& all, const Tensor& like) {
      return all.index_select(0, places.flatten()).to(at::kDouble).view_as(like);
    };
    const Tensor left = states.to(at::kDouble), right = chosen(weight, states);
    const Tensor first = leading(left), second = leading(right), exact = row_dots(first, second);
    if (bias.defined()) exact.add_(chosen(bias, out));
    out.copy_(exact + (row_dots(first, right - second) + row_dots(left - first, right)));
  };
  for_each_chunk(std::array{hidden, wanted.clamp(0, weight.size(0) - 1), values}, sum);
  columns_ = wanted.where(values.isfinite(), -1);
  values_ = values;
}

void LabelLogits::write(const Tensor& part, int64_t first) const {
  const Tensor wanted = columns_ - first, places = wanted.clamp(0, part.size(1) - 1);
  part.scatter_(1, places, values_.where(places == wanted, part.gather(1, places)));
}

}  // namespace assay::logits
