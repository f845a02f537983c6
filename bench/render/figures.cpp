#include "bench/render/figures.h"

namespace assay::bench::render {
namespace {

Figure figure_of(const Estimate& estimate, bool with_spread) {
  return {estimate.value(), with_spread ? std::optional(estimate.interval()) : std::nullopt};
}

}  // namespace

Figure time_figure(const Measurement& m, const Index& report) {
  return figure_of(time_of(m, report), has_spread(m));
}

Figures figures_of(const Measurement& m, const Index& index) {
  const auto is_right = [&](const Measurement* some) {
    const Check* check = some ? index.check(some->row.id()) : nullptr;
    return some != nullptr && !some->near_miss &&
           (check == nullptr || check->status != Status::kFail);
  };
  Figures figures{&m, index.check(m.row.id()), nullptr, time_figure(m, index), is_right(&m)};
  if (!figures.is_right) return figures;
  if (const auto floor = time_over_floor(m)) figures.floor_ratio = figure_of(*floor, has_spread(m));
  const Measurement* yardstick = index.beside(m, "original");
  if (!is_right(yardstick)) yardstick = index.beside(m, "aten");
  if (!is_right(yardstick) || yardstick == &m) return figures;
  figures.yardstick = yardstick->row.contender;
  figures.speedup =
      figure_of(time_over(*yardstick, m, index), has_spread(m) && has_spread(*yardstick));
  return figures;
}

std::vector<Figures> figures_of(const Runs& runs) {
  const Index index(runs.subject().report);
  const RowVerdicts verdicts(runs.verdict);
  std::vector<Figures> all;
  for (const Measurement& m : index.report().measurements) {
    all.emplace_back(figures_of(m, index)).verdict = verdicts.find(m.row);
  }
  return all;
}

}  // namespace assay::bench::render
