#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

// Calls to the operators that do the tensor work. They validate, and record no gradient. Moments
// are a float64 tensor of count, mean and variance.
namespace assay::stats {

// assay::_moments, of this rank's values. Errors start with `caller`.
at::Tensor local_moments(const char* caller, const at::Tensor& xs,
                         const std::optional<at::Tensor>& mask);

// assay::_merge_moments, of the rows of `parts`.
at::Tensor merge_moments(const at::Tensor& parts);

// assay::whiten. Given `parts`, it whitens by their merged moments instead of its own.
at::Tensor local_whiten(const at::Tensor& xs, const std::optional<at::Tensor>& mask,
                        bool shift_mean, const std::optional<at::Tensor>& parts = std::nullopt);

// Throws if these contiguous moments are on the CPU and counted a bad weight. Given those of all
// ranks, it throws on all.
void check_weights(const char* caller, const at::Tensor& moments);

}  // namespace assay::stats
