#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

// What rounds of timing say. Noise in a time is a factor, so errors are those of logarithms.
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

  double value() const { return std::exp(log); }
  // The truth is below `low` with a chance of `risk_low`, and above `high` with one of `risk_high`.
  Interval interval(double risk_low = 0.025, double risk_high = 0.025) const;
};

// The sum of some positive values over the sum of as many others, so that every call counts. The
// error is the jackknife's, which leaves out each round in turn, or each group if there are
// several: the rounds of one process share its luck. That of a single round is infinite.
Estimate ratio_of_sums(const std::vector<double>& numerators,
                       const std::vector<double>& denominators,
                       const std::vector<int>& groups = {});
Estimate mean(const std::vector<double>& values, const std::vector<int>& groups = {});

// The ratio of two independent estimates, with Welch's degrees of freedom.
Estimate operator/(const Estimate& numerator, const Estimate& denominator);

}  // namespace assay::bench
