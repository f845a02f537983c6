#pragma once

#include <optional>
#include <string>

#include "bench/cli/exit.h"
#include "bench/supervise/job.h"

// The commands that need Torch, and so run in workers.
namespace assay::bench {

// `run` and `verify`. An empty `out` writes no report.
ExitCode run_command(Job job, const std::string& out);

// Without `only_ranks`, every world size that has goldens.
ExitCode record_command(Job job, std::optional<int> only_ranks);

ExitCode list_command(const Job& job, bool as_json);

}  // namespace assay::bench
