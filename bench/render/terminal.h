#pragma once

#include <string>
#include <vector>

#include "bench/report/report.h"

namespace assay::bench {

using Cells = std::vector<std::string>;

// Lines up the cells in columns. Those from `first_numeric` on are aligned to the right.
std::string columns(const std::vector<Cells>& lines, std::size_t first_numeric);

// One table of results, rankings where there are candidates, the failures, and the totals.
std::string for_terminal(const Report& report);

// The failures for a terminal, each with its command. A candidate gets one of each kind.
std::string failures_text(const Report& report);

}  // namespace assay::bench
