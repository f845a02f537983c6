#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "bench/render/dossier.h"

namespace assay::bench::render {

// An estimate, with its 95% interval if the rounds were enough for one.
struct Figure {
  double value = 0;
  std::optional<Interval> spread;
};

Figure time_of(const Measurement& measurement);

// What is shown of one measurement. It points into the dossier.
struct Figures {
  const Measurement* measurement = nullptr;
  const Check* check = nullptr;
  const gate::RowVerdict* verdict = nullptr;  // Null for an original or a peer.
  Figure time;
  // A contender that failed its check has neither: a wrong result is never ranked.
  std::optional<Figure> speedup, floor_ratio;
  std::string yardstick;  // Of the speed-up: "original", or without one "aten".
};

// In the order of the subject's measurements.
std::vector<Figures> figures_of(const Dossier& dossier);

// Checks, measurements or verdicts, by the id of their row.
template <typename T>
class ById {
 public:
  explicit ById(const std::vector<T>& items) {
    for (const T& item : items) items_[item.row.id()] = &item;
  }

  // Null if there is none.
  const T* find(const Row& row) const {
    const auto found = items_.find(row.id());
    return found == items_.end() ? nullptr : found->second;
  }

 private:
  std::unordered_map<std::string, const T*> items_;
};

}  // namespace assay::bench::render
