#pragma once

#include "bench/report/report.h"
#include "bench/supervise/job.h"
#include "bench/supervise/nursery.h"

namespace assay::bench {

struct Supervised {
  bool has_grouped_cases = false;  // Some cases need a process group.
  std::string given_up;            // Why the job's candidate should run no more of them.
};

// Runs the job in worker processes, and adds what they find to `report`. After a crash or a hang it
// launches them again for the rest.
Supervised supervise(Job job, Report& report, Nursery* nursery = nullptr);

// The row of a failure that belongs to no case.
Row harness_row(const Job& job, const std::string& step, const std::string& device, int ranks);

}  // namespace assay::bench
