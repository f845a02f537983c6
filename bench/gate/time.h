#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/gate/verdict.h"

namespace assay::bench::gate {

// The same row in the baseline and in the new report.
struct Pair {
  const Measurement* before;
  const Measurement* after;
};

struct TimeChange {
  Change change = Change::kInconclusive;
  std::optional<Interval> ratio;
  std::optional<double> machine;
  std::string reason;  // For a regression or a doubt.
};

// The chance of an error that the gate accepts in each direction.
inline constexpr double kRisk = 0.05;

// `yardsticks` did the same work as `row`. `rows` is how many are judged together, any of which
// could raise a false alarm. docs/gate.md gives the method.
TimeChange compare_time(Pair row, const std::vector<Pair>& yardsticks, double threshold_percent,
                        std::size_t rows);

}  // namespace assay::bench::gate
