#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>

#include <string_view>

namespace assay {

// Whether the tensor's elements lie in its own storage. Those of a meta, fake or sparse tensor do
// not, nor those of a wrapper such as a DTensor.
inline bool is_in_memory(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_meta() &&
         !tensor.is_nested() && !tensor._is_zerotensor() && tensor.has_storage() &&
         (tensor.key_set() & at::kTensorSubclassLike).empty() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

// Throws if the storage is too small for the elements. FSDP frees a parameter by resizing its
// storage to nothing, and leaves the shape. Most of ATen crashes on such a tensor too, so this
// comes before any copy or cast. It passes whatever is not in memory: check a DTensor's local
// tensor.
inline void check_storage(std::string_view operation, std::string_view what,
                          const at::Tensor& tensor) {
  if (!is_in_memory(tensor) || tensor.numel() == 0) return;
  const std::size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(tensor.storage().nbytes() >= needed, operation, ": needs ", needed,
              " bytes of storage for ", what, " of shape ", tensor.sizes(), ", got ",
              tensor.storage().nbytes(),
              "; it was freed, as FSDP does after a module's pass, so call this inside that pass "
              "or unshard the module first");
}

}  // namespace assay
