#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "assay/collective/collective.h"

// Statistics of values that are spread over the ranks of a group. Each call makes one collective,
// or none in a world of one, and gives every rank the same statistics, bit for bit. Ranks may hold
// unequal or empty batches. A mask weighs the values that it is broadcast against, and a value
// under a weight of 0 is ignored even if it is NaN. Weights must not be negative. Only
// reduce_mean has a gradient.
namespace assay {

// Tensors of no dimensions, on the device of the values. With nothing to count, all are 0.
struct GlobalStatistics {
  at::Tensor mean;      // float32, or float64 for float64 inputs.
  at::Tensor variance;  // The population's, in the dtype of the mean.
  at::Tensor count;     // The sum of the weights, in float64.
};

GlobalStatistics get_global_statistics(const at::Tensor& xs,
                                       const std::optional<at::Tensor>& mask = std::nullopt,
                                       const Group& group = {});

// (xs - mean) / sqrt(variance + 1e-6), masked values included, plus the mean unless `shift_mean`.
// With nothing to count, it is zeros.
at::Tensor whiten(const at::Tensor& xs, const std::optional<at::Tensor>& mask,
                  bool shift_mean = true, const Group& group = {});

// The mean of each element over the ranks, in floating point. A null group returns `tensor` itself.
// The gradient is that of dividing this rank's tensor by the world size.
at::Tensor reduce_mean(const at::Tensor& tensor, const Group& group);

// The moments of a stream of batches. Copy the fields to save and restore it.
struct RunningMoments {
  struct Batch {
    double mean = 0;
    double std = 0;  // The sample's, or 0 with fewer than two values.
    double count = 0;
  };

  double mean = 0;
  double std = 1;  // The sample's. It keeps its value until there are two.
  double var = 1;  // The population's.
  double count = 1e-24;

  // Adds every rank's batch, and waits for the device. An empty batch changes nothing.
  Batch update(const at::Tensor& xs, const Group& group = {});
};

}  // namespace assay
