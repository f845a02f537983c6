#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "bench/render/runs.h"

namespace assay::bench::render {

// An estimate, with its 95% interval if the rounds were enough for one.
struct Figure {
  double value = 0;
  std::optional<Interval> spread;
};

Figure time_figure(const Measurement& m, const Index& report);

// What is shown of one measurement. It points into the runs.
struct Figures {
  const Measurement* measurement = nullptr;
  const Check* check = nullptr;
  const gate::RowVerdict* verdict = nullptr;  // Null for an original or a peer.
  Figure time;
  bool is_right = false;
  // A contender that failed its check has neither: a wrong result is never ranked.
  std::optional<Figure> speedup, floor_ratio;
  std::string yardstick;  // Of the speed-up: "original", or without one "aten".
};

// With no verdict.
Figures figures_of(const Measurement& m, const Index& index);

// In the order of the subject's measurements.
std::vector<Figures> figures_of(const Runs& runs);

// Finds the rows of a verdict, which must outlive it.
class RowVerdicts {
 public:
  explicit RowVerdicts(const gate::Verdict& verdict) {
    for (const gate::RowVerdict& row : verdict.rows) rows_[row.row.id()] = &row;
  }

  // Null if there is none.
  const gate::RowVerdict* find(const Row& row) const {
    const auto found = rows_.find(row.id());
    return found == rows_.end() ? nullptr : found->second;
  }

 private:
  std::unordered_map<std::string, const gate::RowVerdict*> rows_;
};

// What the page's scripts draw. Every statistic is computed here: they only lay it out.
// A figure is [value] or [value, low, high], or null where there is none.
Json page_data(const Runs& runs);

}  // namespace assay::bench::render
