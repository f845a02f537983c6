#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "assay/lora/kernel.h"

namespace assay::lora {

inline bool is_transposed(const at::Tensor& matrix) {
  return matrix.stride(1) > matrix.stride(0) && matrix.size(1) > 1;
}

// The operator's arguments, transposed if need be so that a row of the weight is close in memory.
struct Oriented {
  Oriented(const at::Tensor& weight, const at::Tensor& b, const at::Tensor& a,
           const at::Tensor& outputs)
      : transposed(is_transposed(weight)),
        weight(transposed ? weight.t() : weight),
        left(transposed ? a.t() : b),
        right(transposed ? b.t() : a) {
    if (outputs.defined()) {
      factor = outputs.unsqueeze(transposed ? 0 : 1).expand(this->weight.sizes());
    }
  }

  // Of about this many elements, a temporary fits a CPU's cache. An accelerator wants few launches.
  static int64_t part_elements(const at::Tensor& like) { return like.is_cpu() ? 1 << 17 : 1 << 22; }

  Oriented rows(int64_t first, int64_t count) const {
    Oriented part = *this;
    for (at::Tensor* tensor : {&part.weight, &part.left, &part.factor}) {
      if (tensor->defined()) *tensor = tensor->slice(0, first, first + count);
    }
    return part;
  }

  // Calls `body(part, its first row)` on a few rows at a time, so that temporaries stay small.
  template <typename Body>
  void for_each_part(const Body& body) const {
    const int64_t count =
        part_elements(weight) / std::max({weight.size(1), left.size(1), int64_t{1}}) + 1;
    for (int64_t row = 0; row < weight.size(0); row += count) body(rows(row, count), row);
  }

  bool suits_kernel() const;
  Problem problem(double scale) const;
  void merge(double scale) const;
  at::Tensor workspace() const;  // On an accelerator.

  bool transposed;
  at::Tensor weight, left, right, factor;
};

// Raises what lora_merge_ would. Otherwise it marks the weight as changed, and the caller does so.
Oriented begin_merge(const at::Tensor& weight, const at::Tensor& b, const at::Tensor& a,
                     const at::Tensor& factor);

}  // namespace assay::lora
