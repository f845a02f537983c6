#include "bench/render/runs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ctime>
#include <filesystem>

namespace assay::bench::render {
namespace {

// Without its folder, which would tell the readers of a pull request about the runner's disk.
std::string file_name(const std::string& path) { return std::filesystem::path(path).filename(); }

Run read_run(const std::string& path) { return {file_name(path), read_report(path)}; }

// Seconds since the epoch, from RFC 3339.
std::optional<double> start_of(const Run& run) {
  const std::string text = run.fact("started");
  std::tm time{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time);
  if (rest == nullptr) return {};
  double fraction = 0;
  if (*rest == '.') {
    char* end = nullptr;
    fraction = std::strtod(rest, &end);
    rest = end;
  }
  if (strptime(rest, "%z", &time) == nullptr) return {};
  const auto offset = time.tm_gmtoff;  // timegm clears it.
  return static_cast<double>(timegm(&time) - offset) + fraction;
}

}  // namespace

std::string Run::fact(const std::string& key) const {
  const auto found = report.environment.find(key);
  return found != report.environment.end() && found->is_string() ? found->get<std::string>() : "";
}

std::string Run::label() const {
  // assay's own commit says nothing of a user's kernels.
  const bool is_users = !fact("user_commit").empty() || !fact("catalog").empty();
  const std::string commit = fact(is_users ? "user_commit" : "commit");
  return commit.empty() ? file : commit;
}

std::string Run::description() const {
  std::vector<std::string> parts{label(), fact("started"),
                                 fact("gpu").empty() ? fact("cpu") : fact("gpu"),
                                 fact("size").empty() ? "" : "size " + fact("size")};
  std::erase(parts, "");
  return fmt::format("{}", fmt::join(parts, " · "));
}

Runs read_runs(const Request& request) {
  Runs runs;
  for (const std::string& path : request.reports) runs.all.push_back(read_run(path));
  if (std::ranges::all_of(runs.all, [](const Run& run) { return start_of(run).has_value(); })) {
    std::ranges::stable_sort(runs.all, {}, start_of);
  }
  if (!request.baseline.empty()) runs.baseline = read_run(request.baseline);
  if (!request.policy.empty()) runs.policy = gate::read_policy(request.policy);
  runs.policy_file = file_name(request.policy);
  runs.verdict = gate::judge(runs.subject().report,
                             runs.baseline ? &runs.baseline->report : nullptr, runs.policy);
  if (const auto paired = runs.subject().report.baseline; paired && !runs.baseline) {
    runs.baseline = {"the other side of the pairs", *paired};
  }
  return runs;
}

}  // namespace assay::bench::render
