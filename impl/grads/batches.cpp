#include "assay/grads/batches.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "assay/grads/multi_tensor.h"
#include "assay/operator/storage.h"

namespace assay::grads {

using at::Tensor;

Tensor numbers_of(const Tensor& tensor) {
  Tensor values = tensor;
  if (tensor.layout() != at::kStrided) {
    values = tensor.is_sparse() ? tensor._values() : tensor.values();
  }
  check_storage("grad_norm", "a gradient", values);
  if (!values.is_complex()) return values;
  return at::view_as_real(values.is_conj() ? values.conj() : values);
}

bool may_repeat_indices(const Tensor& tensor) {
  return tensor.is_sparse() && !tensor.is_coalesced();
}

Tensor totals_of(const Tensor& sparse) {
  return sparse.to(at::promoteTypes(sparse.scalar_type(), at::kDouble)).coalesce();
}

void Batches::add(const Tensor& numbers, double weight) {
  if (numbers.numel() == 0) return;
  auto batch = std::ranges::find(batches_, numbers.device(), &Batch::device);
  if (batch == batches_.end()) batch = batches_.insert(batch, {numbers.device()});
  batch->tensors.push_back(numbers);
  batch->weights.push_back(weight);
}

Tensor Batches::sum_of_squares(at::Device device) const {
  Tensor total;
  for (const Batch& batch : batches_) {
    const Tensor sum = grads::sum_of_squares(batch.tensors, batch.weights).to(device);
    total = total.defined() ? total + sum : sum;
  }
  return total.defined() ? total : at::zeros({}, at::device(device).dtype(at::kDouble));
}

void Batches::scale(double factor) const {
  for (const Batch& batch : batches_) scale_(batch.tensors, factor);
}

}  // namespace assay::grads
