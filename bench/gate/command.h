#pragma once

#include <string>

#include "bench/cli/exit.h"

namespace assay::bench::gate {

// Paths. An empty one is an option that was not given.
struct Request {
  std::string report, baseline, policy, out;
};

ExitCode gate_command(const Request& request);

}  // namespace assay::bench::gate
