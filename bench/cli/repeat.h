#pragma once

#include <string>

#include "bench/report/report.h"
#include "bench/supervise/job.h"

namespace assay::bench {

// One word for a POSIX shell, whatever the text holds.
std::string shell_word(const std::string& text);

// A shell command that runs the row's case again, as the job ran it. With `whole_utility` it runs
// all the job's cases of that utility, for a failure that needs those before it.
std::string repeat_command(const Job& job, const Row& row, bool whole_utility = false);

// The job that wrote a report, as far as its `environment` tells. A key that is missing or has
// another type leaves the default.
Job job_of(const Json& environment);

// The job that wrote a report, as far as its `environment` tells.
Job job_of(const Json& environment);

}  // namespace assay::bench
