#include "bench/gate/gate.h"

#include <fmt/format.h>

#include <algorithm>

#include "bench/gate/changes.h"
#include "bench/gate/comparable.h"
#include "bench/gate/demands.h"

namespace assay::bench::gate {
namespace {

bool times_originals(const Report& report) {
  return std::any_of(report.measurements.begin(), report.measurements.end(),
                     [](const Measurement& row) { return row.row.contender == "original"; });
}

void note_idle_rules(const Policy& policy, const std::vector<RowVerdict>& rows,
                     Findings& findings) {
  for (const ThresholdRule& rule : policy.thresholds) {
    const auto applies = [&](const RowVerdict& row) { return matches(rule.match, row.row); };
    if (std::any_of(rows.begin(), rows.end(), applies)) continue;
    findings.note(fmt::format("the thresholds for '{}' match no row", rule.match));
  }
}

}  // namespace

Verdict judge(const Report& report, const Report* baseline, const Policy& policy) {
  Findings findings(report, policy);
  const auto doubt = [&](const std::string& reason) {
    findings.add(Topic::kReport, kCannotJudge, std::string(), reason);
  };
  for (const Check& check : report.checks) {
    if (check.status == Status::kFail && check.row.is_judged()) findings.add_failed(check);
  }
  if (report.is_cut_short() || (baseline != nullptr && baseline->is_cut_short())) {
    doubt(fmt::format("the {} is unfinished: its run was stopped by --deadline",
                      report.is_cut_short() ? "report" : "baseline"));
    return std::move(findings).conclude(baseline != nullptr, {});
  }
  if (const auto difference = baseline ? incomparable(report, *baseline) : std::nullopt) {
    doubt(*difference);
    return std::move(findings).conclude(true, {});
  }

  const Report nothing;
  const Index index(report);
  auto rows = compare_rows(index, Index(baseline ? *baseline : nothing), policy, findings);
  const auto is_new = [](const RowVerdict& row) { return row.change == Change::kNew; };
  if (outcome(report) == kCannotJudge) {
    doubt("the report is empty: none of assay's checks ran");
  } else if (baseline == nullptr) {
    findings.note("there is no baseline, so time, memory and error were not compared");
  } else if (outcome(*baseline) == kCannotJudge) {
    doubt("the baseline is empty: none of assay's checks ran in it");
  } else if (std::all_of(rows.begin(), rows.end(), is_new)) {
    doubt("the reports have no row in common");
  } else if (baseline->measurements.empty() && !report.measurements.empty()) {
    doubt("the baseline has no measurements: it was made by `verify`, not by `run`");
  } else if (!report.measurements.empty() &&
             !(times_originals(report) && times_originals(*baseline))) {
    findings.note("the originals were not timed in both runs, so aten and the floor stand in");
  }

  for (const Demand& demand : policy.demands) judge_demand(demand, index, findings);
  for (const Coverage& coverage : policy.coverage) judge_coverage(coverage, report, findings);
  note_idle_rules(policy, rows, findings);
  return std::move(findings).conclude(baseline != nullptr, std::move(rows));
}

}  // namespace assay::bench::gate
