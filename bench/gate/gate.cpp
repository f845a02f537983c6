#include "bench/gate/gate.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>

#include "bench/gate/changes.h"
#include "bench/gate/comparable.h"
#include "bench/gate/demands.h"
#include "bench/protocol/options.h"
#include "bench/report/files.h"

namespace assay::bench::gate {
namespace {

bool times_originals(const Report& report) {
  return std::any_of(report.measurements.begin(), report.measurements.end(),
                     [](const Measurement& row) { return row.row.contender == "original"; });
}

void note_failures(const Report& paired, Findings& findings) {
  for (const Check& check : paired.checks) {
    if (check.status != Status::kFail) continue;
    findings.note(fmt::format("the baseline failed {}: {}", check.row.id(), check.reason));
  }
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

Verdict judge(const Report& report, const Report* stored, const Policy& policy) {
  Findings findings(report, policy);
  const auto doubt = [&](const std::string& reason) {
    findings.add(Topic::kReport, kCannotJudge, std::string(), reason);
  };
  const Report* paired = report.baseline.get();
  if (paired && stored && !have_one_build(*paired, *stored)) {
    findings.note("the pairs were timed against another build than --baseline, and are not judged");
    paired = nullptr;
  }
  const bool compared = stored || paired;
  for (const Check& check : report.checks) {
    if (check.status == Status::kFail && check.row.is_judged()) findings.add_failed(check);
  }
  if (report.is_cut_short() || (stored && stored->is_cut_short())) {
    doubt(fmt::format("the {} is unfinished: its run was stopped by --deadline",
                      report.is_cut_short() ? "report" : "baseline"));
    return std::move(findings).conclude(compared, {});
  }
  if (const auto difference = stored ? incomparable(report, *stored) : std::nullopt) {
    doubt(*difference);
    return std::move(findings).conclude(true, {});
  }

  const Index index(report);
  auto rows = compare_rows(index, {stored, paired}, policy, findings);
  const auto is_new = [](const RowVerdict& row) { return row.change == Change::kNew; };
  if (outcome(report) == kCannotJudge) {
    doubt("the report is empty: none of assay's checks ran");
  } else if (stored && outcome(*stored) == kCannotJudge) {
    doubt("the baseline is empty: none of assay's checks ran in it");
  } else if (compared && !rows.empty() && std::ranges::all_of(rows, is_new)) {
    doubt("the reports have no row in common");
  } else if (stored && !paired && !report.measurements.empty()) {
    if (stored->measurements.empty()) {
      doubt("the baseline has no measurements: it was made by `verify`, not by `run`");
    } else if (!times_originals(report) || !times_originals(*stored)) {
      findings.note(
          "the originals were not timed in both runs, so a slower machine looks like slower code");
    }
  }
  if (paired) note_failures(*paired, findings);

  for (const Demand& demand : policy.demands) judge_demand(demand, index, findings);
  for (const Coverage& coverage : policy.coverage) judge_coverage(coverage, report, findings);
  note_idle_rules(policy, rows, findings);
  return std::move(findings).conclude(compared, std::move(rows));
}

ExitCode gate_command(const Request& request) {
  if (!request.out.empty()) {
    require_writable(request.out, {request.report, request.baseline, request.policy});
  }
  const Policy policy = request.policy.empty() ? Policy() : read_policy(request.policy);
  // Parsing is most of the work.
  auto reading = std::async(std::launch::async, [&] {
    return request.baseline.empty() ? std::nullopt : std::optional(read_report(request.baseline));
  });
  Report report = read_report(request.report);
  const std::optional<Report> baseline = reading.get();
  if (request.no_baseline) {
    report.baseline.reset();
  } else if (!baseline && !report.baseline) {
    throw InputError(request.report +
                     " is not of a paired run, so it needs --baseline or --no-baseline");
  }

  Verdict verdict = judge(report, baseline ? &*baseline : nullptr, policy);
  verdict.narrowing = narrowing_of(report.environment);
  if (!verdict.has_baseline) {
    verdict.notes.emplace_back("there is no baseline, so time, memory and error were not compared");
  }
  write_and_print(request.out, request.out.empty() ? "" : to_text(verdict, 1) + '\n',
                  for_terminal(verdict));
  return verdict.code;
}

}  // namespace assay::bench::gate
