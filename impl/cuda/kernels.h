#pragma once

#include "assay/grads/kernel.h"
#include "assay/logits/kernel.h"
#include "assay/lora/remainder.h"
#include "assay/sampling/kernel.h"
#include "assay/stats/advantages_kernel.h"
#include "assay/stats/kernel.h"

namespace assay::cuda {

// The entry points of the .cu files. Operators reach them only through this table, so that the
// same operator code serves a GPU and the tests' emulated device.
struct Kernels {
  decltype(&logits::forward_cuda_workspace_bytes) logits_workspace_bytes;
  decltype(&logits::forward_cuda) logits_forward;
  decltype(&logits::backward_cuda) logits_backward;
  decltype(&logits::is_capturing_cuda) is_capturing;
  decltype(&sampling::top_p_cuda) top_p;
  decltype(&stats::part_count_cuda) part_count;
  decltype(&stats::summarize_cuda) summarize;
  decltype(&stats::merge_cuda) merge_moments;
  decltype(&stats::whiten_cuda) whiten;
  decltype(&stats::advantages_cuda) advantages;
  decltype(&grads::sum_of_squares_cuda_workspace) sum_of_squares_workspace;
  decltype(&grads::sum_of_squares_cuda) sum_of_squares;
  decltype(&grads::sketch_cuda) sketch;
  decltype(&grads::scale_cuda) scale;
  decltype(&lora::merge_cuda) lora_merge;
  decltype(&lora::hash_rows_cuda) hash_rows;
  decltype(&lora::find_lost_cuda) find_lost;
  decltype(&lora::count_lost_cuda) count_lost;
  decltype(&lora::move_lost_cuda) move_lost;
};

// Those that are linked into the caller's own library.
[[gnu::visibility("hidden")]] inline Kernels linked_kernels() {
  return {&logits::forward_cuda_workspace_bytes,
          &logits::forward_cuda,
          &logits::backward_cuda,
          &logits::is_capturing_cuda,
          &sampling::top_p_cuda,
          &stats::part_count_cuda,
          &stats::summarize_cuda,
          &stats::merge_cuda,
          &stats::whiten_cuda,
          &stats::advantages_cuda,
          &grads::sum_of_squares_cuda_workspace,
          &grads::sum_of_squares_cuda,
          &grads::sketch_cuda,
          &grads::scale_cuda,
          &lora::merge_cuda,
          &lora::hash_rows_cuda,
          &lora::find_lost_cuda,
          &lora::count_lost_cuda,
          &lora::move_lost_cuda};
}

}  // namespace assay::cuda
