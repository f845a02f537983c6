#pragma once

#include <vector>

#include "bench/gate/findings.h"
#include "bench/gate/index.h"

namespace assay::bench::gate {

// A verdict for each row of assay's own contenders that ran in either report.
std::vector<RowVerdict> compare_rows(const Index& report, const Index& baseline,
                                     const Policy& policy, Findings& findings);

}  // namespace assay::bench::gate
