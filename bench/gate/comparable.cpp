#include "bench/gate/comparable.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace assay::bench::gate {
namespace {

using Names = std::set<std::string>;

std::string differs(const std::string& what, const Json& now, const Json& before) {
  return fmt::format("another {}: {}, where the baseline has {}", what, to_text(now),
                     to_text(before));
}

Names devices_used(const Report& report) {
  Names devices;
  for (const Check& check : report.checks) {
    if (check.status != Status::kSkipped) devices.insert(check.row.device);
  }
  for (const Measurement& row : report.measurements) devices.insert(row.row.device);
  return devices;
}

// Whether the same utilities were timed, but on none of the same cases.
bool has_other_workloads(const Report& report, const Report& baseline) {
  Names utilities, cases;
  for (const Measurement& now : report.measurements) {
    utilities.insert(now.row.utility);
    cases.insert(now.row.utility + '/' + now.row.case_key());
  }
  const std::vector<Measurement>& before = baseline.measurements;
  return !before.empty() && std::all_of(before.begin(), before.end(), [&](const Measurement& old) {
    return utilities.contains(old.row.utility) &&
           !cases.contains(old.row.utility + '/' + old.row.case_key());
  });
}

}  // namespace

std::optional<std::string> incomparable(const Report& report, const Report& baseline) {
  const Names devices = devices_used(report), old_devices = devices_used(baseline);
  if (!devices.empty() && !old_devices.empty() && devices != old_devices) {
    return differs("device", devices, old_devices);
  }
  std::vector<std::string> keys{"device", "gpu", "size", "model", "shapes", "dtypes", "inputs"};
  if (!devices.contains("cuda")) keys.insert(keys.end(), {"cpu", "threads"});
  const Json &now = report.environment, &before = baseline.environment;
  for (const std::string& key : keys) {
    if (!now.contains(key) || !before.contains(key) || now[key] == before[key]) continue;
    return differs(key == "threads" ? "number of threads" : key, now[key], before[key]);
  }
  if (!has_other_workloads(report, baseline)) return std::nullopt;
  return "another workload: none of the baseline's cases was timed";
}

std::string unlike_methods(const Report& report, const Report& baseline) {
  return differs("method of measuring", report.method(), baseline.method());
}

bool have_one_build(const Report& a, const Report& b) {
  const auto is_one = [&](const char* key) {
    const Json mark = a.fact(key);
    return mark.is_string() && !mark.get<std::string>().ends_with("-dirty") && mark == b.fact(key);
  };
  if (a.fact("catalog").is_string() && a.fact("user_commit").is_string())
    return is_one("user_commit");
  return is_one("build") || is_one("commit");
}

std::optional<std::string> incomparable(const Row& row, const Row& baseline) {
  if (row.work() != baseline.work()) return differs("workload", row.work(), baseline.work());
  if (row.ranks != baseline.ranks) return differs("number of ranks", row.ranks, baseline.ranks);
  if (row.shared_gpu == baseline.shared_gpu) return std::nullopt;
  return "another device: the ranks shared a GPU in only one of the runs";
}

std::optional<std::string> incomparable(const Measurement& row, const Measurement& baseline) {
  if (row.bytes_moved != baseline.bytes_moved && row.bytes_moved > 0 && baseline.bytes_moved > 0) {
    return differs("workload, in bytes", row.bytes_moved, baseline.bytes_moved);
  }
  return incomparable(row.row, baseline.row);
}

}  // namespace assay::bench::gate
