#include "bench/statistics/times.h"

namespace assay::bench {
namespace {

Estimate own_time(const Measurement& m) { return mean(m.seconds, m.process); }

const Measurement* anchor_of(const Measurement& m, const Index& report) {
  return m.anchor_seconds.empty() ? nullptr : report.beside(m, "tuned");
}

Estimate over_tuned(const Measurement& m, const Measurement& tuned) {
  if (&m == &tuned) return {};
  if (m.anchor_seconds.empty()) return own_time(m) / own_time(tuned);
  const bool is_aligned = m.anchor_seconds.size() == m.process.size();
  return own_time(m) / mean(m.anchor_seconds, is_aligned ? m.process : std::vector<int>());
}

}  // namespace

Estimate time_of(const Measurement& m, const Index& report) {
  const Measurement* tuned = anchor_of(m, report);
  return tuned ? own_time(*tuned) / (Estimate() / over_tuned(m, *tuned)) : own_time(m);
}

Estimate time_over(const Measurement& a, const Measurement& b, const Index& report) {
  const Measurement* tuned = anchor_of(a.anchor_seconds.empty() ? b : a, report);
  return tuned ? over_tuned(a, *tuned) / over_tuned(b, *tuned) : own_time(a) / own_time(b);
}

std::optional<Estimate> time_over_floor(const Measurement& m) {
  const std::optional<double> floor = m.floor_seconds();
  if (!floor) return std::nullopt;
  // The floor is the median, as a stalled probe must not flatter a row. A report may give no more.
  Estimate ratio = m.floor_rounds.size() > 1 ? own_time(m) / mean(m.floor_rounds) : own_time(m);
  ratio.log = own_time(m).log - std::log(*floor);
  return ratio;
}

Estimate paired_change(const Measurement& m) {
  std::vector<double> ours, theirs;
  for (const Pair& pair : m.pairs) {
    ours.push_back(pair.seconds * pair.calls);
    theirs.push_back(pair.baseline_seconds * pair.calls);
  }
  return ratio_of_sums(ours, theirs);
}

}  // namespace assay::bench
