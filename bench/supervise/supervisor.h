#pragma once

#include "bench/report/report.h"
#include "bench/supervise/job.h"
#include "bench/supervise/nursery.h"

namespace assay::bench {

struct Supervised {
  std::vector<Row> grouped_rows;  // Those that need a process group.
  std::string given_up;           // Why the job's candidate should run no more of them.
};

// Runs the job in worker processes, and adds what they find to `report`. After a crash or a hang it
// launches them again for the rest. At the job's deadline, the rest is skipped. Only a worker knows
// what that is, so a lone one is given the time to say, and ranks come with `expected` rows.
Supervised supervise(Job job, Report& report, Nursery* nursery = nullptr,
                     const std::vector<Row>& expected = {});

// The row of a failure that belongs to no case.
Row harness_row(const Job& job, const std::string& step, const std::string& device, int ranks);

}  // namespace assay::bench
