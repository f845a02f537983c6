#pragma once

#include <optional>
#include <string>

#include "bench/gate/verdict.h"
#include "bench/statistics/decision.h"

// How a row's time has changed. `rows` is how many are judged together.
namespace assay::bench::gate {

struct TimeChange {
  Change change = Change::kInconclusive;
  std::optional<Decision> decision;
  std::optional<double> machine;  // The original's change, where that was divided out.
  std::string reason;             // For a regression or a doubt.
};

TimeChange compare_pairs(const Measurement& row, double threshold_percent, std::size_t rows);

// A measurement, and the report that it is in.
struct Stored {
  const Measurement& row;
  const Index& report;
};

TimeChange compare_stored(Stored after, Stored before, double threshold_percent, std::size_t rows);

}  // namespace assay::bench::gate
