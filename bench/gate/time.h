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

// The other contenders that did a row's work in both runs.
struct Witnesses {
  std::vector<Pair> theirs;  // Originals and peers.
  std::optional<Pair> aten, tuned;
};

struct TimeChange {
  Change change = Change::kInconclusive;
  std::optional<Interval> ratio;
  std::optional<double> machine;
  std::string reason;  // For a regression or a doubt.
};

// The chance of an error that the gate accepts in each direction.
inline constexpr double kRisk = 0.05;

// `rows` is how many are judged together, any of which could raise a false alarm. docs/gate.md
// gives the method.
TimeChange compare_time(Pair row, const Witnesses& witnesses, double threshold_percent,
                        std::size_t rows);

}  // namespace assay::bench::gate
