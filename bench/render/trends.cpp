#include "bench/render/trends.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <map>

#include "bench/gate/comparable.h"
#include "bench/render/text.h"
#include "bench/report/index.h"

namespace assay::bench::render {
namespace {

constexpr int kMostTries = 4;

// The gate's verdict on one run against an earlier one.
class Comparison {
 public:
  Comparison(const Run& earlier, const Run& later, const gate::Policy& policy)
      : verdict_(gate::judge(later.report, &earlier.report, policy)), rows_(verdict_) {
    for (const gate::Finding& finding : verdict_.findings) {
      // Demands and coverage hold whatever the earlier run did, so they explain no step.
      if (finding.code == kFailed && finding.topic < gate::Topic::kDemand) {
        reasons_[finding.id].push_back(finding.reason);
      }
    }
  }

  const gate::RowVerdict* find(const Row& row) const { return rows_.find(row); }

  std::string explain(const gate::RowVerdict& row) const {
    if (const auto found = reasons_.find(row.row.id()); found != reasons_.end()) {
      return fmt::format("{}", fmt::join(found->second, "; "));
    }
    std::vector<std::string> parts;
    if (row.time) parts.push_back("time " + percent_change(row.time->ratio.estimate));
    if (const double mebibytes = static_cast<double>(row.extra_bytes.value_or(0)) / (1 << 20);
        std::abs(mebibytes) >= 0.1) {
      parts.push_back(fmt::format("memory {:+.1f} MiB", mebibytes));
    }
    return fmt::format("{}", fmt::join(parts, ", "));
  }

 private:
  gate::Verdict verdict_;
  RowVerdicts rows_;
  std::map<std::string, std::vector<std::string>> reasons_;
};

// Adds run `now` to every trend. A row is compared with the last run that has it, so that a run of
// only some utilities hides no step in the others.
void extend(Trends& trends, std::size_t now, const gate::Policy& policy) {
  const Index index(trends.runs[now]->report);
  std::map<std::size_t, Comparison> comparisons;
  const auto against = [&](std::size_t earlier) -> const Comparison& {
    return comparisons.try_emplace(earlier, *trends.runs[earlier], *trends.runs[now], policy)
        .first->second;
  };
  for (Trend& trend : trends.rows) {
    const Measurement* measurement = index.measurement(trend.latest->row.id());
    if (measurement == nullptr || gate::incomparable(*trend.latest, *measurement)) continue;
    trend.times[now] = time_figure(*measurement, index);
    std::size_t first = 0;
    while (!trend.times[first]) ++first;
    if (first == now) continue;

    // A noisy run must not hide a step, so the search goes on past a few, but not past a step.
    const std::size_t earliest = trend.steps.empty() ? first : trend.steps.back().to;
    const gate::RowVerdict* row = nullptr;
    std::size_t last = now;
    for (int tries = 0; tries < kMostTries && last > earliest; ++tries) {
      --last;
      while (!trend.times[last]) --last;
      row = against(last).find(trend.latest->row);
      if (row == nullptr || row->change != gate::Change::kInconclusive) break;
    }
    if (row &&
        (row->change == gate::Change::kRegressed || row->change == gate::Change::kImproved)) {
      trend.steps.push_back({last, now, row->change, against(last).explain(*row)});
    }
    if (now + 1 < trends.runs.size()) continue;
    if (const auto* whole = against(first).find(trend.latest->row)) trend.overall = whole->time;
  }
}

// Nightly runs often share a commit, and then their start tells them apart.
std::vector<std::string> labels_of(const std::vector<const Run*>& runs) {
  std::map<std::string, int> uses;
  for (const Run* run : runs) ++uses[run->label()];
  std::vector<std::string> labels;
  for (const Run* run : runs) {
    std::string& label = labels.emplace_back(run->label());
    if (uses[label] == 1) continue;
    const std::string started = run->fact("started");
    label +=
        fmt::format(" ({})", started.empty() ? fmt::format("report {}", labels.size()) : started);
  }
  return labels;
}

}  // namespace

Trends trends_of(const Runs& runs) {
  Trends trends;
  const Run& subject = runs.subject();
  if (subject.report.measurements.empty()) return trends;
  for (const Run& run : runs.all) {
    if (run.report.measurements.empty()) {
      trends.left_out.push_back(run.file + ": it timed nothing");
    } else if (const auto difference = gate::incomparable(subject.report, run.report)) {
      trends.left_out.push_back(fmt::format("{}, taken as a baseline: {}", run.file, *difference));
    } else if (subject.report.method() != run.report.method()) {
      trends.left_out.push_back(run.file + ": " + gate::unlike_methods(subject.report, run.report));
    } else {
      trends.runs.push_back(&run);
    }
  }
  trends.labels = labels_of(trends.runs);
  if (trends.runs.size() < 2) return trends;
  for (const Measurement& m : subject.report.measurements) {
    if (!m.row.is_judged()) continue;
    trends.rows.push_back({&m, std::vector<std::optional<Figure>>(trends.runs.size())});
  }
  for (std::size_t now = 0; now < trends.runs.size(); ++now) extend(trends, now, runs.policy);
  return trends;
}

}  // namespace assay::bench::render
