#pragma once

#include <vector>

#include "bench/worker/verify/golden.h"

namespace assay::bench {

// Verifies the tasks that no earlier worker finished, times the workloads, and sends the results.
void run(const Worker& worker, std::vector<Task>& tasks, Goldens& goldens);

// Makes one timed call whenever the supervisor names a row, until it ends this process.
[[noreturn]] void take_turns(const Worker& worker, std::vector<Task>& tasks);

}  // namespace assay::bench
