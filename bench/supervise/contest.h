#pragma once

#include "bench/report/report.h"
#include "bench/supervise/job.h"

namespace assay::bench {

// The whole of `run` or `verify`. Each candidate goes first, in processes of its own, and gets its
// verdict on standard error at once. The other contenders follow, in processes that never load one.
Report run_contest(Job job);

}  // namespace assay::bench
