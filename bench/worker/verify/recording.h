#pragma once

#include <vector>

#include "bench/worker/verify/golden.h"

namespace assay::bench {

// Drops the cases that do not fit this world size, and names the rest for their golden file: it is
// written whole, so its cases succeed or are run again together.
void group_by_utility(const Job& job, std::vector<Task>& tasks);

// Runs the originals. Stages their results in the scratch folder or, for `record --check`, compares
// them with the committed goldens. Each case is reported as a check.
void record(const Worker& worker, const std::vector<Task>& tasks, Goldens& committed);

}  // namespace assay::bench
