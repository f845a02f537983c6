#pragma once

#include "bench/worker/task.h"

namespace assay::bench {

// The versions of Python and of those installed packages that results depend on.
Json package_versions();

// The report's `environment`: the machine, the software and the options of this run.
Json describe_environment(const Worker& worker);

}  // namespace assay::bench
