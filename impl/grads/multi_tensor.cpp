// Validation, the choice of kernel, and the ATen versions.
#include "assay/grads/multi_tensor.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include <set>
#include <tuple>
#include <vector>

#include "assay/cuda/kernels.h"
#include "assay/grads/kernel.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/dispatch.h"
#include "assay/operator/storage.h"
#include "assay/operator/tensors.h"

namespace assay::grads {
namespace {

using at::Tensor;

void check_tensors(const char* name, at::TensorList tensors) {
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(tensor.is_floating_point() && tensor.layout() == at::kStrided, name,
                     ": needs strided floating-point tensors, got a ", tensor.layout(), " ",
                     tensor.scalar_type());
    check_storage(name, "a tensor", tensor);
    TORCH_CHECK(tensor.device() == tensors[0].device(), name, ": needs tensors on one device, got ",
                tensors[0].device(), " and ", tensor.device());
  }
}

// Neither operator cares about the order of elements, so a transposed tensor is an array too.
bool use_kernel(const Tensor& tensor) {
  return use_tuned_kernel(tensor) && is_kernel_dtype(tensor.scalar_type()) &&
         tensor.is_non_overlapping_and_dense();
}

Array array_of(const Tensor& tensor, const void* data, double weight = 1) {
  return {const_cast<void*>(data), tensor.numel(), kernel_dtype(tensor.scalar_type()), weight};
}

// This is the fake kernel too.
Tensor allocate_sum(at::TensorList tensors, c10::ArrayRef<double> weights) {
  TORCH_CHECK_VALUE(!tensors.empty() && tensors.size() == weights.size(),
                    "sum_of_squares: needs one tensor or more and a weight for each, got ",
                    tensors.size(), " and ", weights.size());
  check_tensors("sum_of_squares", tensors);
  return tensors[0].new_empty({}, at::kDouble);
}

void launch_sum(Arrays arrays, const Tensor& sum) {
  if (sum.is_cpu()) {
    *sum.mutable_data_ptr<double>() = sum_of_squares_cpu(arrays);
    return;
  }
  const cuda::Kernels& kernels = kernels_for(sum.device());
  const Tensor workspace = sum.new_empty({kernels.sum_of_squares_workspace(arrays)});
  kernels.sum_of_squares(arrays, workspace.mutable_data_ptr<double>(),
                         sum.mutable_data_ptr<double>(), current_stream(sum.device()));
}

void launch_scale(Arrays arrays, double factor, const Tensor& any) {
  if (any.is_cpu()) return scale_cpu(arrays, factor);
  kernels_for(any.device()).scale(arrays, factor, current_stream(any.device()));
}

Tensor run_sum(at::TensorList tensors, c10::ArrayRef<double> weights) {
  const at::NoGradGuard no_grad;
  Tensor sum = allocate_sum(tensors, weights);
  const c10::DeviceGuard device(sum.device());
  std::vector<Array> arrays;
  std::vector<size_t> others;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (use_kernel(tensors[i])) {
      arrays.push_back(array_of(tensors[i], tensors[i].const_data_ptr(), weights[i]));
    } else {
      others.push_back(i);
    }
  }
  if (arrays.empty()) {
    sum.zero_();
  } else {
    launch_sum(arrays, sum);
  }
  for (const size_t i : others) {
    for_each_part(tensors[i],
                  [&](const Tensor& part) { sum.add_(widened(part).square_().sum(), weights[i]); });
  }
  return sum;
}

void check_scale(at::TensorList tensors, double /*factor*/) { check_tensors("scale_", tensors); }

void run_scale(at::TensorList tensors, double factor) {
  if (tensors.empty()) return;
  check_scale(tensors, factor);
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK(at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                "scale_: needs elements that do not share memory, got shape ", tensor.sizes(),
                " with strides ", tensor.strides());
  }
  const at::NoGradGuard no_grad;
  const c10::DeviceGuard device(tensors[0].device());
  std::vector<Array> arrays;
  std::set<std::tuple<void*, int64_t, std::vector<int64_t>>> seen;
  for (const Tensor& tensor : tensors) {
    void* data = tensor.mutable_data_ptr();
    const bool dense = tensor.is_non_overlapping_and_dense();
    const at::IntArrayRef strides = dense ? at::IntArrayRef() : tensor.strides();
    if (!seen.emplace(data, tensor.numel(), strides.vec()).second) continue;
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    if (use_kernel(tensor)) {
      arrays.push_back(array_of(tensor, data));
    } else {
      // Through float32, as in the kernels. Some versions of Torch would round only once.
      const at::ScalarType wide = at::promote_types(tensor.scalar_type(), at::kFloat);
      for_each_part(tensor,
                    [&](const Tensor& part) { part.copy_(widened(part).mul_(factor).to(wide)); });
    }
  }
  if (!arrays.empty()) launch_scale(arrays, factor, tensors[0]);
}

}  // namespace

Tensor sum_of_squares(at::TensorList tensors, c10::ArrayRef<double> weights) {
  static const auto op = find_operator<decltype(run_sum)>("assay::sum_of_squares");
  return op.call(tensors, weights);
}

void scale_(at::TensorList tensors, double factor) {
  static const auto op = find_operator<decltype(run_scale)>("assay::scale_");
  op.call(tensors, factor);
}

TORCH_LIBRARY_FRAGMENT(assay, library) {
  library.def("sum_of_squares(Tensor[] tensors, float[] weights) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.impl("sum_of_squares", c10::DispatchKey::CompositeExplicitAutograd, run_sum);
  library.impl("sum_of_squares", c10::DispatchKey::Meta, allocate_sum);
  library.impl("sum_of_squares", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());

  library.def("scale_(Tensor(a!)[] tensors, float factor) -> ()", {at::Tag::pt2_compliant_tag});
  library.impl("scale_", c10::DispatchKey::CompositeExplicitAutograd, run_scale);
  library.impl("scale_", c10::DispatchKey::Meta, check_scale);
  library.impl("scale_", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace assay::grads
