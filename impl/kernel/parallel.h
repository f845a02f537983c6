#pragma once

#include <cstdint>
#include <functional>

namespace assay {

// ATen's threads, for kernels that cannot include Torch. operator/parallel.cpp defines these.

// Calls `body(begin, end)` on ranges that partition [0, count), using no more than one thread for
// every `grain` items. The ranges depend on the thread count, so a result must not depend on them.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

int thread_count();

}  // namespace assay
