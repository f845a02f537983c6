#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "assay/collective/collective.h"

// The L2 norm of gradients that are spread over the ranks of a group, and clipping by it.
namespace assay {

// What one rank holds of one gradient.
struct Gradient {
  static constexpr int64_t kReplicated = 0;

  // Dense or sparse, real or complex, on any device. It may be empty.
  at::Tensor local;
  // How many ranks hold this same part: 1 for a shard that no other rank has. With kReplicated they
  // are found by `name` and `shard`, and checked to be copies.
  int64_t copies = kReplicated;
  // Where `local` is only a term: the groups to sum it over, whose ranks count among the `copies`,
  // and what to divide that sum by.
  std::vector<Group> partial_over;
  int64_t divisor = 1;
  // Whole gradients of one name and shape are copies. Those with no name are matched in order.
  std::string name;
  // If the gradient is cut into parts: a number other than 0 for the way that it is cut, the same
  // on all ranks, and which part this is. Stages or experts of one name are different shards too.
  int64_t split = 0, shard = 0;
};

// The norm of all the gradients as one vector, with the same bits on every rank. Every rank of the
// group must call it, even one with no gradients. If copies differ by more than rounding, all ranks
// throw c10::ValueError. Where all have the same names, it makes one collective and waits for the
// device once. Partial gradients take more of both, and ranks must list them in the same order.
double grad_norm(c10::ArrayRef<Gradient> gradients, const Group& group = {});

// Returns that norm, and if it exceeds `max_norm` multiplies the gradients by max_norm / norm.
double clip_grad_norm(c10::ArrayRef<Gradient> gradients, double max_norm, const Group& group = {});

}  // namespace assay
