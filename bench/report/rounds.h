#pragma once

#include <vector>

#include "bench/report/report.h"
#include "bench/report/response.h"

// Which rounds of a measurement count, and what they say once the machine's pace is taken out.
namespace assay::bench {

// A round is disturbed when its contention is this much above the usual.
inline constexpr double kDisturbance = 0.1;

// The median, or 0 if it was not recorded.
double usual_contention(const Measurement& measurement);

// Without the rounds whose contention is above `most`. Lists that lack a value for each round go.
Measurement undisturbed(Measurement measurement, double most);

// Of values from a measurement's rounds, allowing for the processes that they came from.
Estimate typical_in(const Measurement& measurement, const std::vector<double>& values);
Estimate typical_time(const Measurement& measurement);

// Of at least one round. A single value is taken as exact, since a report may give only the median.
Estimate typical_floor(const Measurement& measurement);

// Its times, with its paces as their causes.
Series paced(const Measurement& measurement);

// Round by round.
std::vector<double> ratios(std::vector<double> numerators, const std::vector<double>& denominators);

}  // namespace assay::bench
