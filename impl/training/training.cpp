#include "assay/training/training.h"

#include <c10/util/Exception.h>

namespace assay {

std::vector<std::vector<std::int64_t>> round_robin(std::int64_t requests, std::int64_t workers) {
  TORCH_CHECK_VALUE(workers > 0, "round_robin: needs at least one worker, got ", workers);
  std::vector<std::vector<std::int64_t>> shares(workers);
  if (requests <= 0) return shares;
  for (auto& share : shares) share.reserve(requests / workers + 1);
  for (std::int64_t request = 0; request < requests; ++request) {
    shares[request % workers].push_back(request);
  }
  return shares;
}

c10::ScalarType dtype_from_string(std::string_view name) {
  if (name == "bfloat16") return c10::kBFloat16;
  if (name == "float16") return c10::kHalf;
  TORCH_CHECK_VALUE(name == "float32",
                    "dtype_from_string: needs 'bfloat16', 'float16' or 'float32', got '", name,
                    "'");
  return c10::kFloat;
}

std::optional<std::int64_t> accumulation_steps(std::int64_t global_batch, std::int64_t batch,
                                               std::int64_t world) {
  TORCH_CHECK_VALUE(global_batch > 0 && batch > 0 && world > 0,
                    "accumulation_steps: needs positive sizes, got a global batch of ",
                    global_batch, ", a batch of ", batch, " and a world of ", world);
  // Dividing twice cannot overflow, as batch * world could.
  if (global_batch % batch != 0 || global_batch / batch % world != 0) return std::nullopt;
  return global_batch / batch / world;
}

}  // namespace assay
