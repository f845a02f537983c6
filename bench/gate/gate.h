#pragma once

#include "bench/gate/policy.h"
#include "bench/gate/verdict.h"

namespace assay::bench::gate {

// Against `stored` if there is one, and otherwise against the report's own pairs. With neither,
// every row is new, and only the checks and the policy are judged.
Verdict judge(const Report& report, const Report* stored, const Policy& policy);

// Paths. An empty one is an option that was not given.
struct Request {
  std::string report, baseline, policy, out;
  bool no_baseline = false;
};

ExitCode gate_command(const Request& request);

}  // namespace assay::bench::gate
