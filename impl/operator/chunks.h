#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>

namespace assay {

// Calls `body` on matching views of tensors that share every dimension but the last, a few rows of
// the first tensor at a time, so that an ATen version's temporaries stay small. Nothing is copied.
template <size_t kCount, typename Body>
void for_each_chunk(const std::array<at::Tensor, kCount>& tensors, const Body& body) {
  const at::Tensor& first = tensors[0];
  // A CPU wants the temporaries in its cache; an accelerator wants few launches.
  const int64_t budget = first.is_cpu() ? int64_t{1} << 17 : int64_t{1} << 24;
  if (first.dim() == 1 || first.numel() <= budget) {
    std::apply(body, tensors);
    return;
  }
  const int64_t size = first.size(0);
  const int64_t slices = std::max<int64_t>(1, budget / (first.numel() / size));
  for (int64_t begin = 0; begin < size; begin += slices) {
    std::array<at::Tensor, kCount> views;
    for (size_t i = 0; i < kCount; ++i) {
      views[i] =
          slices == 1 ? tensors[i].select(0, begin) : tensors[i].slice(0, begin, begin + slices);
    }
    for_each_chunk(views, body);
  }
}

}  // namespace assay
