#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

// From gradients of any layout and device to what the operators of multi_tensor.h take.
namespace assay::grads {

// The stored numbers, as a real strided view.
at::Tensor numbers_of(const at::Tensor& tensor);

bool may_repeat_indices(const at::Tensor& tensor);

// A copy of a sparse tensor with each index once, and its total in float64.
at::Tensor totals_of(const at::Tensor& sparse);

// Tensors sorted by device, since an operator takes those of one.
class Batches {
 public:
  void add(const at::Tensor& numbers, double weight = 1);
  at::Tensor sum_of_squares(at::Device device) const;
  void scale(double factor) const;

 private:
  struct Batch {
    at::Device device;
    std::vector<at::Tensor> tensors;
    std::vector<double> weights;
  };
  std::vector<Batch> batches_;
};

}  // namespace assay::grads
