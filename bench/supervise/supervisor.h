#pragma once

#include "bench/report/report.h"
#include "bench/supervise/job.h"

namespace assay::bench {

// Runs the job in worker processes, and adds what they find to `report`. After a crash or a hang it
// launches them again for the rest. Returns whether the job has cases that need a process group.
bool supervise(Job job, Report& report);

}  // namespace assay::bench
