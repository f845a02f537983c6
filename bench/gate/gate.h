#pragma once

#include "bench/gate/policy.h"
#include "bench/gate/verdict.h"

namespace assay::bench::gate {

// With no baseline, every row is new, and only the checks and the policy are judged.
Verdict judge(const Report& report, const Report* baseline, const Policy& policy);

}  // namespace assay::bench::gate
