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

std::vector<Figures> figures_of(const Runs& runs) {
  const Index index(runs.subject().report);
  const RowVerdicts verdicts(runs.verdict);
  const auto is_right = [&](const Measurement* m) {
    const Check* check = m ? index.check(m->row.id()) : nullptr;
    return m != nullptr && !m->near_miss && (check == nullptr || check->status != Status::kFail);
  };

  std::vector<Figures> all;
  for (const Measurement& m : index.report().measurements) {
    Figures& figures = all.emplace_back(
        Figures{&m, index.check(m.row.id()), verdicts.find(m.row), time_figure(m, index)});
    if (!is_right(&m)) continue;
    if (const auto floor = time_over_floor(m))
      figures.floor_ratio = figure_of(*floor, has_spread(m));
    const Measurement* yardstick = index.beside(m, "original");
    if (!is_right(yardstick)) yardstick = index.beside(m, "aten");
    if (!is_right(yardstick) || yardstick == &m) continue;
    figures.yardstick = yardstick->row.contender;
    figures.speedup =
        figure_of(time_over(*yardstick, m, index), has_spread(m) && has_spread(*yardstick));
  }
  return all;
}

}  // namespace assay::bench::render
