#pragma once

#include <vector>

#include "bench/verify/golden.h"
#include "bench/worker/task.h"

namespace assay::bench {

// Verifies the tasks that no earlier launch finished, times the workloads, and sends the results.
void run(const Worker& worker, std::vector<Task>& tasks, Goldens& goldens);

}  // namespace assay::bench
