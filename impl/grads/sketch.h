#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace assay::grads {

struct Salted {
  at::Tensor numbers;  // Real and strided.
  uint32_t salt;
};

// The sketch of kernel.h, as a float64 vector on `device`. Elements count in their logical order,
// so copies get one sketch, up to rounding, whatever their strides, dtypes and devices.
at::Tensor sketch(const std::vector<Salted>& tensors, at::Device device);

}  // namespace assay::grads
