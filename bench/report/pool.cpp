#include "bench/report/pool.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>

#include "bench/report/skipped_work.h"

namespace assay::bench {
namespace {

void append(std::vector<double>& values, const std::vector<double>& more) {
  values.insert(values.end(), more.begin(), more.end());
}

void pool(Check& check, const Check& later) {
  if (later.status > check.status) {
    check.status = later.status;
    check.reason = later.reason;
    if (later.status != Status::kDiverges) check.reason += " (in a later process)";
  }
  check.max_error = std::max(check.max_error, later.max_error);
  check.bound_used = std::max(check.bound_used, later.bound_used);
}

void pool(Measurement& measurement, const Measurement& later) {
  measurement.process.resize(measurement.seconds.size(), 0);
  append(measurement.process, std::vector(later.seconds.size(), measurement.process.back() + 1));
  append(measurement.seconds, later.seconds);
  append(measurement.kernel_seconds, later.kernel_seconds);
  append(measurement.anchor_seconds, later.anchor_seconds);
  if (measurement.anchor_seconds.size() != measurement.seconds.size()) {
    measurement.anchor_seconds.clear();
  }
  append(measurement.floor_rounds, later.floor_rounds);
  append(measurement.contention, later.contention);
  for (const auto& [job, rounds] : later.paces) append(measurement.paces[job], rounds);
  measurement.gpu_state = later.gpu_state;
}

template <typename T>
std::map<std::string, const T*> by_id(const std::vector<T>& rows) {
  std::map<std::string, const T*> found;
  for (const T& row : rows) found.emplace(row.row.id(), &row);
  return found;
}

}  // namespace

void pool(Report& report, const Report& later) {
  if (later.is_cut_short()) report.mark_cut_short();
  auto checks = by_id(later.checks);
  const auto asked_for = by_id(report.measurements), timed = by_id(later.measurements);
  std::set<std::string> failed;
  for (Check& check : report.checks) {
    const std::string id = check.row.id();
    if (const auto again = checks.extract(id)) {
      const Check& found = *again.mapped();
      if (!later.is_cut_short() || found.status != Status::kSkipped) pool(check, found);
      if (found.status == Status::kFail) failed.insert(id);
    } else if (asked_for.contains(id)) {
      pool(check, {check.row, Status::kFail, "it did not run"});
    }
  }
  // Such as that its workers could not start.
  for (const auto& [id, check] : checks) report.checks.push_back(*check);

  std::erase_if(report.measurements, [&](const Measurement& row) {
    return later.is_cut_short() ? failed.contains(row.row.id()) : !timed.contains(row.row.id());
  });
  for (Measurement& row : report.measurements) {
    if (const auto more = timed.find(row.row.id()); more != timed.end()) pool(row, *more->second);
  }
  fail_skipped_work(report);  // No one process may have had the rounds to show it.
}

}  // namespace assay::bench
