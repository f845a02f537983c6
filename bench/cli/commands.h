#pragma once

#include <optional>
#include <string>

#include "bench/protocol/job.h"
#include "bench/report/exit.h"

// The commands that need Torch, and so run in workers.
namespace assay::bench {

// `run` and `verify`. An empty `out` writes no report, and an empty `policy` is the default one.
ExitCode run_command(Job job, const std::string& out, const std::string& policy, bool verbose);

// Without `only_ranks`, every world size that has goldens.
ExitCode record_command(Job job, std::optional<int> only_ranks);

ExitCode list_command(const Job& job, bool as_json);

}  // namespace assay::bench
