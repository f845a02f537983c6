#pragma once

#include <vector>

#include "bench/worker/task.h"

namespace assay::bench {

// Checks the contenders on each input of a described case in turn, until they are wrong. Each gets
// one check for them all. Every rank must make the same call.
std::vector<event::Checked> check_series(const Worker& worker, const Task& task,
                                         const std::vector<const Contender*>& contenders);

}  // namespace assay::bench
