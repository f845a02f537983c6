#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

// Collectives over c10d, so NCCL on GPUs and Gloo on CPUs. A null group is a world of one, and a
// world of one does no communication. With NCCL they are ordered on the current stream, and the
// host does not wait.
namespace assay {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

int world_size(const Group& group);

// Every rank's tensor, stacked in rank order. A rank that merges these itself, in that order, gets
// the same bits as every other, whatever algorithm the backend chose.
at::Tensor all_gather(const at::Tensor& mine, const Group& group);

// Replaces a contiguous tensor with its sum over the ranks.
void all_reduce_sum(const at::Tensor& tensor, const Group& group);

// Sets what runs each collective, from its launch to its end; call it before the first. Python's
// module lets go of the GIL there. Gloo's threads take the GIL to free an earlier collective's
// tensors, and meanwhile hold the lock that a launch needs.
void run_collectives_with(void (*run)(c10::function_ref<void()> collective));

}  // namespace assay
