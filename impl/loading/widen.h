#pragma once

#include <cstdint>

namespace assay {

// bfloat16 to float32, the usual conversion of a load. Its stores bypass the cache: the weights are
// not read again soon, and an ordinary store would fetch each line before overwriting it.
void widen_bfloat16(const void* from, int64_t count, float* to);

}  // namespace assay
