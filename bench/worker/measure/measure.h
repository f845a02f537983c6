#pragma once

#include <functional>
#include <vector>

#include "bench/worker/task.h"
#include "bench/worker/verify/inputs.h"

namespace assay::bench {

// Is shown a contender's last timed result, or the exception that ended its timing.
using Inspect = std::function<void(const Contender&, const Judged&)>;

using Measurements = std::vector<std::pair<const Contender*, Measurement>>;

// Times the contenders of a workload in interleaved rounds, with cold caches and a floor for each
// round, then measures their memory and counts in calls of their own. While the times are noisy it
// adds rounds, within the task's budget. Every rank must make the same call.
Measurements measure(const Worker& worker, const Task& task,
                     const std::vector<const Contender*>& contenders, const Inspect& inspect);

}  // namespace assay::bench
