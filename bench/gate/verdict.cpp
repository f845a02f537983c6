#include "bench/gate/verdict.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <map>

#include "bench/report/text.h"

namespace assay::bench::gate {
namespace {

constexpr std::size_t kShown = 10;

std::map<Change, int> count_changes(const Verdict& verdict) {
  std::map<Change, int> counts;
  for (const RowVerdict& row : verdict.rows) ++counts[row.change];
  return counts;
}

std::string finding_text(const Finding& finding) {
  const char* label = finding.waived ? "WAIVED" : finding.code == kFailed ? "FAIL" : "UNSURE";
  std::string text = fmt::format("{} {}{}\n  {}\n", label, name_of(finding.topic),
                                 finding.id.empty() ? "" : ": " + printable(finding.id),
                                 printable(finding.reason));
  if (finding.waived) return text + fmt::format("  waiver: {}\n", printable(*finding.waived));
  return finding.repeat ? text + fmt::format("  repeat: {}\n", printable(*finding.repeat)) : text;
}

}  // namespace

std::string name_of(Change change) {
  return std::array{"unchanged", "improved", "new", "inconclusive", "missing", "regressed"}.at(
      static_cast<std::size_t>(change));
}

std::string name_of(Topic topic) {
  return std::array{"check", "report", "missing", "time",    "memory",
                    "count", "error",  "demand",  "coverage"}
      .at(static_cast<std::size_t>(topic));
}

std::string name_of(ExitCode code) {
  return code == kPassed ? "passed" : code == kFailed ? "failed" : "cannot judge";
}

void to_json(Json& out, const Verdict& verdict) {
  out = {{"schema", kVerdictSchema},  {"outcome", name_of(verdict.code)},
         {"exit_code", verdict.code}, {"has_baseline", verdict.has_baseline},
         {"notes", verdict.notes},    {"counts", Json::object()},
         {"findings", Json::array()}, {"rows", Json::array()}};
  out["narrowing"] = verdict.narrowing;
  for (const auto& [change, count] : count_changes(verdict)) out["counts"][name_of(change)] = count;
  for (const Finding& finding : verdict.findings) {
    out["findings"].push_back({{"topic", name_of(finding.topic)},
                               {"outcome", name_of(finding.code)},
                               {"id", finding.id},
                               {"reason", finding.reason},
                               {"repeat", finding.repeat},
                               {"waived", finding.waived}});
  }
  Json& rows = out["rows"];
  for (const RowVerdict& row : verdict.rows) {
    Json& item = rows.emplace_back();
    item["id"] = row.row.id();
    item["utility"] = row.row.utility;
    item["contender"] = row.row.contender;
    item["verdict"] = name_of(row.change);
    if (row.time) {
      item["time_ratio"] = row.time->ratio.estimate;
      item["time_ratio_low"] = row.time->ratio.low;
      item["time_ratio_high"] = row.time->ratio.high;
      item["time_resolution"] = row.time->resolution();
    }
    if (row.machine) item["machine_ratio"] = *row.machine;
    if (row.extra_bytes) item["extra_bytes"] = *row.extra_bytes;
  }
}

std::string for_terminal(const Verdict& verdict) {
  std::string text;
  for (std::size_t i = 0; i < std::min(verdict.findings.size(), kShown); ++i) {
    text += finding_text(verdict.findings[i]);
  }
  if (verdict.findings.size() > kShown) {
    text +=
        fmt::format("{} more findings; --out keeps them all\n", verdict.findings.size() - kShown);
  }
  for (const std::string& note : verdict.notes) text += fmt::format("note: {}\n", printable(note));
  for (const std::string& gap : verdict.narrowing) text += fmt::format("Never checked: {}\n", gap);
  std::vector<std::string> counts;
  for (const auto& [change, count] : count_changes(verdict)) {
    counts.push_back(fmt::format("{} {}", count, name_of(change)));
  }
  return fmt::format("{}{}gate: {}{}{}\n", text, text.empty() ? "" : "\n", name_of(verdict.code),
                     counts.empty() ? "" : "; rows: ", fmt::join(counts, ", "));
}

}  // namespace assay::bench::gate
