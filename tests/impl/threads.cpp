#include "tests/impl/threads.h"

#include "assay/kernel/parallel.h"

namespace assay {

void parallel_for(int64_t count, int64_t, const std::function<void(int64_t, int64_t)>& body) {
  for (int i = threads; i > 0; --i) body(count * (i - 1) / threads, count * i / threads);
}

int thread_count() { return threads; }

}  // namespace assay
