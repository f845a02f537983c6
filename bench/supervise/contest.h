#pragma once

#include "bench/supervise/pairs.h"

namespace assay::bench {

// The whole of `run` or `verify`. Each candidate goes first, in processes of its own, and gets its
// verdict on standard error at once. The other contenders follow, in processes that never load one.
// A paired run checks the baseline before all that, and times the pairs after it.
Report run_contest(Job job, const ThresholdOf& threshold_of);

}  // namespace assay::bench
