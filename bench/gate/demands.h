#pragma once

#include "bench/gate/findings.h"
#include "bench/report/index.h"

// What a policy asks of a report on its own, with no baseline.
namespace assay::bench::gate {

void judge_demand(const Demand& demand, const Index& index, Findings& findings);
void judge_coverage(const Coverage& coverage, const Report& report, Findings& findings);

}  // namespace assay::bench::gate
