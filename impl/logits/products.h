#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

// The matrix products of a head, a part of the vocabulary at a time. Parts of that, and not of the
// rows, so that the weight is read once and each part of its gradient is finished at once.
namespace assay::logits {

// Calls body(logits, first column). The logits are the body's to overwrite. `bias` may be
// undefined. `dtype` is that of the inputs or, for 16 bits, float32.
void for_each_part(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& bias,
                   at::ScalarType dtype,
                   const std::function<void(const at::Tensor&, int64_t)>& body);

// out = grad' hidden.
void sum_over_rows(at::Tensor out, const at::Tensor& grad, const at::Tensor& hidden);

// sum += grad weight, with no sum rounded to 16 bits. `grad` may be wider than the weight.
void add_product(at::Tensor& sum, const at::Tensor& grad, const at::Tensor& weight);

}  // namespace assay::logits
