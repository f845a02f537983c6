#pragma once

#include <string>

#include "bench/report/index.h"

namespace assay::bench::render {

// The checks of each family, the times of each workload, rankings where there are candidates, the
// failures, and a summary. `verbose` shows every utility and contender.
std::string for_terminal(const Report& report, bool verbose);

// The failures for a terminal, each with its command. A candidate gets one of each kind. Those of
// originals and peers are no fault of assay's, and are shown only `with_yardsticks`.
std::string failures_text(const Report& report, bool with_yardsticks);

// What passed, how much faster it was, what was never checked, and what to try next.
std::string closing_text(const Index& index, bool verbose);

std::string times_text(double ratio);

}  // namespace assay::bench::render
