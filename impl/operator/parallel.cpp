#include "assay/kernel/parallel.h"

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

namespace assay {

// at::parallel_for is inline OpenMP, and would tie this library to the very runtime that Torch was
// built with. Torch's C interface runs the same loop from inside Torch.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(&body)>(context))(begin, end);
  };
  void* context = const_cast<void*>(static_cast<const void*>(&body));
  TORCH_CHECK(torch_parallel_for(0, count, grain, call, context) == AOTI_TORCH_SUCCESS,
              "a CPU kernel failed on one of ATen's threads");
}

int thread_count() { return at::get_num_threads(); }

}  // namespace assay
