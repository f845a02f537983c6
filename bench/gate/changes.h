#pragma once

#include <vector>

#include "bench/gate/findings.h"
#include "bench/report/index.h"

namespace assay::bench::gate {

// What a report is held against: a stored report, the other side of its pairs, or both if they are
// of one build. The pairs' side then stands for the workloads that it measured.
struct Baseline {
  const Report* stored = nullptr;
  const Report* paired = nullptr;
};

// A verdict for each row of assay's own contenders that ran on either side.
std::vector<RowVerdict> compare_rows(const Index& report, const Baseline& baseline,
                                     const Policy& policy, Findings& findings);

}  // namespace assay::bench::gate
