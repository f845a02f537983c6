#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "assay/collective/collective.h"

// The L2 norm of gradients that are spread over the ranks of a group, and clipping by it.
namespace assay {

// What one rank holds of one gradient.
struct Gradient {
  static constexpr int64_t kReplicated = 0;

  // Dense or sparse, real or complex, on any device. It may be empty.
  at::Tensor local;
  // How many ranks hold this same part: 1 for a shard that no other rank has. kReplicated is for a
  // whole gradient that every rank has a copy of.
  int64_t copies = kReplicated;
  // Where `local` is only a term: the groups to sum it over, whose ranks count among the `copies`,
  // and what to divide that sum by.
  std::vector<Group> partial_over;
  int64_t divisor = 1;
};

// The norm of all the gradients as one vector, with the same bits on every rank. Every rank of the
// group must call it, even one with no gradients. It makes one collective and waits for the device
// once; partial gradients take more of both, and every rank must list as many, in the same order.
double grad_norm(c10::ArrayRef<Gradient> gradients, const Group& group = {});

// Returns that norm, and if it exceeds `max_norm` multiplies the gradients by max_norm / norm.
double clip_grad_norm(c10::ArrayRef<Gradient> gradients, double max_norm, const Group& group = {});

}  // namespace assay
