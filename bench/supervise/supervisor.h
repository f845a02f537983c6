#pragma once

#include "bench/supervise/workers.h"

namespace assay::bench {

struct Supervised {
  std::vector<Row> grouped_rows;  // Those that need a process group.
  SoFar so_far;
};

// Runs the job in worker processes, and adds what they find to `report`. After a crash or a hang it
// starts others for the rest. At the job's deadline, the rest is skipped. Only a worker knows what
// that is, so a lone one is given the time to say, and ranks come with `expected` rows.
Supervised supervise(Job job, Report& report, ForkServer* forks = nullptr,
                     const std::vector<Row>& expected = {});

// The same for the cases that need no process group, and then for those that do.
Report supervise_all(Job job, ForkServer* forks = nullptr);

// A failure that belongs to no case.
Check harness_failure(const Job& job, const Report& report, const std::string& step,
                      const std::string& reason);

}  // namespace assay::bench
