#pragma once

#include <optional>

#include "bench/report/index.h"
#include "bench/statistics/estimate.h"

// The figures of a measurement, as the terminal, the page and the gate all give them. A candidate
// was timed in a process of its own, so it is compared through its anchor: `tuned`, timed beside
// it.
namespace assay::bench {

inline bool has_spread(const Measurement& m) { return m.seconds.size() >= kFewestRounds; }

// The mean call.
Estimate time_of(const Measurement& m, const Index& report);

// The time of `a` over that of `b`, which did the same work.
Estimate time_over(const Measurement& a, const Measurement& b, const Index& report);

std::optional<Estimate> time_over_floor(const Measurement& m);

// This build's time over the baseline's, with its error over the pairs. There must be some.
Estimate paired_change(const Measurement& m);

}  // namespace assay::bench
