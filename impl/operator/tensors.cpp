#include "assay/operator/tensors.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include "assay/kernel/huge_pages.h"
#include "assay/operator/accelerator.h"
#include "assay/operator/choice.h"

namespace assay {

bool is_kernel_dtype(at::ScalarType dtype) {
  return dtype == at::kDouble || dtype == at::kFloat || dtype == at::kBFloat16 ||
         dtype == at::kHalf;
}

DType kernel_dtype(at::ScalarType dtype) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_kernel_dtype(dtype), "assay has no kernels for ", dtype);
  if (dtype == at::kDouble) return DType::kFloat64;
  if (dtype == at::kFloat) return DType::kFloat32;
  return dtype == at::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
}

bool use_tuned_kernel(const at::Tensor& tensor) {
  return tuned_kernels_enabled() && (tensor.is_cpu() || has_kernels(tensor.device().type()));
}

Rows rows_of(at::Tensor& tensor) {
  Rows rows{tensor.const_data_ptr(),
            kernel_dtype(tensor.scalar_type()),
            1,
            tensor.size(-1),
            tensor.stride(-1),
            1,
            {1},
            {0}};
  for (int64_t dim = tensor.dim() - 2; dim >= 0; --dim) {
    const int64_t size = tensor.size(dim);
    const int64_t stride = tensor.stride(dim);
    if (size == 1) continue;
    const int last = rows.rank - 1;
    if (rows.count == 1) {
      rows.sizes[last] = size;
      rows.strides[last] = stride;
    } else if (stride == rows.sizes[last] * rows.strides[last]) {
      rows.sizes[last] *= size;
    } else if (rows.rank < Rows::kMaxRank) {
      rows.sizes[rows.rank] = size;
      rows.strides[rows.rank++] = stride;
    } else {
      tensor = tensor.clone(at::MemoryFormat::Contiguous);
      return rows_of(tensor);
    }
    rows.count *= size;
  }
  return rows;
}

const void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

at::Tensor output_like(const at::Tensor& tensor) {
  at::Tensor output = at::empty(tensor.sizes(), tensor.options());
  if (output.is_cpu()) prefer_huge_pages(output.mutable_data_ptr(), output.nbytes());
  return output;
}

at::Tensor workspace_on(at::Device device, size_t bytes) {
  return at::empty({static_cast<int64_t>(bytes)}, at::TensorOptions(at::kByte).device(device));
}

bool autocast_widens(const at::Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  return device != at::kCPU && tensor.scalar_type() != at::kDouble &&
         at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device);
}

bool needs_composite_derivative(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper) ||
         tensor._fw_grad(/*level=*/0).defined();
}

}  // namespace assay
