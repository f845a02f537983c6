#include "bench/render/figures.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "bench/gate/index.h"
#include "bench/report/rounds.h"

namespace assay::bench::render {
namespace {

bool has_spread(const Measurement& measurement) {
  return measurement.seconds.size() >= kFewestRounds;
}

Figure figure_of(const Estimate& estimate, bool with_spread) {
  return {std::exp(estimate.log), with_spread ? std::optional(estimate.interval()) : std::nullopt};
}

std::optional<Figure> floor_ratio(const Measurement& measurement) {
  const std::vector<double>& rounds = measurement.floor_rounds;
  if (rounds.empty() || std::ranges::min(rounds) <= 0) return {};
  return figure_of(typical_time(measurement) / typical_floor(measurement), has_spread(measurement));
}

}  // namespace

Figure time_of(const Measurement& measurement) {
  return figure_of(typical_time(measurement), has_spread(measurement));
}

std::vector<Figures> figures_of(const Dossier& dossier) {
  const Report& report = dossier.subject().report;
  const gate::Index index(report);
  const RowVerdicts verdicts(dossier.verdict);
  const auto is_wrong = [&](const Row& row) {
    const Check* check = index.check(row.id());
    return check != nullptr && check->status == Status::kFail;
  };

  std::map<std::string, const Measurement*> yardsticks;
  for (const char* contender : {"original", "aten"}) {
    for (const Measurement& m : report.measurements) {
      if (m.row.contender == contender && !is_wrong(m.row)) yardsticks.emplace(m.row.work(), &m);
    }
  }

  std::map<std::string, const Measurement*> tuned;
  for (const Measurement& m : report.measurements) {
    if (m.row.contender == "tuned") tuned.emplace(m.row.work(), &m);
  }
  // A candidate was timed in another process, where only `tuned` took turns with it.
  const auto comparable_time = [&](const Measurement& m) {
    const Measurement* here = tuned[m.row.work()];
    if (here == nullptr || m.anchor_seconds.empty()) return typical_time(m);
    return typical_time(m) / (typical_in(m, m.anchor_seconds) / typical_time(*here));
  };

  std::vector<Figures> all;
  for (const Measurement& m : report.measurements) {
    Figures& figures =
        all.emplace_back(Figures{&m, index.check(m.row.id()), verdicts.find(m.row), time_of(m)});
    if (is_wrong(m.row)) continue;
    figures.floor_ratio = floor_ratio(m);
    const Measurement* yardstick = yardsticks[m.row.work()];
    if (yardstick == nullptr || yardstick == &m) continue;
    figures.yardstick = yardstick->row.contender;
    figures.speedup = figure_of(typical_time(*yardstick) / comparable_time(m),
                                has_spread(m) && has_spread(*yardstick));
  }
  return all;
}

}  // namespace assay::bench::render
