#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/render/figures.h"

namespace assay::bench::render {

// Where the gate saw a row regress or improve, against the last run that measured it.
struct Step {
  std::size_t from = 0, to = 0;  // Indices into Trends::runs.
  gate::Change change = gate::Change::kRegressed;
  std::string what;
};

struct Trend {
  const Measurement* latest = nullptr;
  std::vector<std::optional<Figure>> times;  // One for each run, if it timed the same work.
  std::vector<Step> steps;
  // The gate's ratio of the last time to the first, which shows a drift too slow to make a step.
  std::optional<Decision> overall;
};

// It points into the runs.
struct Trends {
  std::vector<const Run*> runs;       // Oldest first.
  std::vector<std::string> labels;    // One for each run.
  std::vector<std::string> left_out;  // Each names a run that is unlike the subject, and says how.
  std::vector<Trend> rows;            // Those of assay's own contenders that the subject measured.
};

Trends trends_of(const Runs& runs);

}  // namespace assay::bench::render
