#include "bench/report/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace assay::bench {

std::string Row::case_key() const { return dtype ? case_name + "/" + *dtype : case_name; }

std::string Row::work() const {
  return fmt::format("{}/{}/{}{}", utility, case_key(), device,
                     backend ? fmt::format("/{}x{}", *backend, ranks) : "");
}

std::string Row::id() const { return stored_id.empty() ? work() + "/" + contender : stored_id; }

std::optional<double> Measurement::floor_seconds() const {
  return floor_rounds.empty() ? std::nullopt : std::optional(median(floor_rounds));
}

int Report::count(Status status) const {
  return static_cast<int>(std::ranges::count(checks, status, &Check::status));
}

Check& Report::check_of(const Row& row) {
  return *std::ranges::find(checks, row.id(), [](const Check& check) { return check.row.id(); });
}

void Report::append(const Report& part) {
  Json facts = part.environment;
  facts.update(environment, /*merge_objects=*/true);
  environment = std::move(facts);
  checks.insert(checks.end(), part.checks.begin(), part.checks.end());
  measurements.insert(measurements.end(), part.measurements.begin(), part.measurements.end());
  dropped.insert(dropped.end(), part.dropped.begin(), part.dropped.end());
}

bool tells_more(const Check& a, const Check& b) {
  const auto order = [](const Check& check) {
    return std::tuple(check.status != Status::kFail, check.near_miss,
                      check.kind == Kind::kNotRaised, check.row.backend.has_value(),
                      check.problem().was_stopped());
  };
  return order(a) < order(b);
}

ExitCode outcome(const Report& report) {
  bool ran = false;
  std::map<std::pair<std::string, std::string>, bool> candidates_ran;
  for (const Check& check : report.checks) {
    if (!check.row.is_judged()) continue;
    if (check.status == Status::kFail) return kFailed;
    ran |= check.status != Status::kSkipped;
    if (check.row.is_candidate()) {
      candidates_ran[{check.row.utility, check.row.contender}] |= check.status != Status::kSkipped;
    }
  }
  // The run was made to judge them, so the passes of others cannot stand in for theirs.
  for (const auto& [candidate, did_run] : candidates_ran) ran &= did_run;
  return ran && !report.is_cut_short() ? kPassed : kCannotJudge;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return std::midpoint(values.at((values.size() - 1) / 2), values.at(values.size() / 2));
}

}  // namespace assay::bench
