#pragma once

#include <cstddef>
#include <vector>

#include "bench/report/statistics.h"

namespace assay::bench {

// Positive values in the order of time, and for each possible cause of their changes, as many more.
struct Series {
  std::vector<double> values;
  std::vector<std::vector<double>> causes;
  std::vector<double> groups;  // As `typical` takes them.
};

// How values follow their causes: as a product of powers of them. The exponents are fitted to the
// changes within each series, so that a step between two series is never taken for a response.
// Where those changes say little, the exponents stay equal, add up to 1, and are held to be vague.
class Response {
 public:
  // They must have the same causes, and at least kFewestRounds values each.
  explicit Response(const std::vector<Series>& all);

  // The typical value of one of them, had its causes been 1. Its error leaves out the exponents'.
  Estimate level(std::size_t series) const;

  // Of two levels. The further apart their causes were, the more the exponents' error counts.
  Estimate ratio(std::size_t numerator, std::size_t denominator) const;

 private:
  std::vector<double> residuals(const Series& series) const;
  void refit();

  std::vector<Series> logs_;
  std::vector<double> exponents_;
  std::vector<double> covariance_;  // Of the exponents' errors, row after row.
  double overfit_ = 1;              // By how much fitting has shrunk the variance of the residuals.
};

}  // namespace assay::bench
