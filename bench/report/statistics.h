#pragma once

#include <cstddef>
#include <vector>

// What rounds of timing say. Noise in a time is a factor, so all of this works on logarithms.
namespace assay::bench {

// Fewer rounds than this say nothing reliable about their own spread.
inline constexpr std::size_t kFewestRounds = 5;

// A time, or a ratio of times.
struct Interval {
  double low = 1;
  double estimate = 1;
  double high = 1;
};

// A logarithm, with the variance of its error and that variance's degrees of freedom.
struct Estimate {
  double log = 0;
  double variance = 0;
  double freedom = 1;

  // The truth is below `low` with a chance of `risk_low`, and above `high` with one of `risk_high`.
  Interval interval(double risk_low = 0.025, double risk_high = 0.025) const;
};

// The mean of the middle 60% of positive values, so that a disturbed round does not count, with
// Yuen's error. The values are in the order of time, and the error grows where each resembles the
// one before. One value has an infinite error.
//
// `groups`, unless empty, has a label for each value. Those with one label may share an error, as
// the rounds of a process do, so the error is at least the jackknife's over the groups.
Estimate typical(const std::vector<double>& values, const std::vector<double>& groups = {});
Estimate typical_of_logs(const std::vector<double>& logs, const std::vector<double>& groups = {});

// How many of these values, in the order of time, say as much as one independent value would.
double redundancy(const std::vector<double>& values);

std::vector<double> logarithms(std::vector<double> values);

// The ratio of two independent estimates, with Welch's degrees of freedom.
Estimate operator/(const Estimate& numerator, const Estimate& denominator);

}  // namespace assay::bench
