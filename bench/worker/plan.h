#pragma once

#include <map>
#include <vector>

#include "bench/worker/task.h"

namespace assay::bench {

struct Plan {
  std::vector<Task> tasks;           // For this launch.
  std::vector<Task> grouped;         // Those that wait for a launch with a process group.
  std::vector<Row> dropped;          // The workloads that only another build's own catalog has.
  std::vector<std::string> retired;  // "UTILITY/CASE" of cases that were deleted on purpose.
  std::map<std::string, std::string> families;  // By utility.
};

// Resolves names, originals and inputs, so that bad input shows before work starts. In the process
// of a candidate, the plan has only its utility, and only itself as a contender.
Plan make_plan(const Worker& worker);

}  // namespace assay::bench
