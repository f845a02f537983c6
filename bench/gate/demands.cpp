#include "bench/gate/demands.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "bench/statistics/decision.h"

namespace assay::bench::gate {
namespace {

struct Limit {
  const char* what;
  double value;
  bool is_least;
};

void hold_to(const Limit& limit, const Estimate& estimate, const Measurement& row, std::size_t rows,
             Findings& findings) {
  const double shared = kRisk / static_cast<double>(rows);
  const Interval found =
      limit.is_least ? estimate.interval(kRisk, shared) : estimate.interval(shared, kRisk);
  if (limit.is_least ? found.low >= limit.value : found.high <= limit.value) return;
  const bool missed = limit.is_least ? found.high < limit.value : found.low > limit.value;
  findings.add(Topic::kDemand, missed ? kFailed : kCannotJudge, row.row,
               fmt::format("{}its {} is {:.3g}x ({:.3g} to {:.3g}), and must be at {} {:g}x",
                           missed ? "" : "too noisy: ", limit.what, found.estimate, found.low,
                           found.high, limit.is_least ? "least" : "most", limit.value));
}

void judge_row(const Demand& demand, const Measurement& row, const Index& index, std::size_t rows,
               Findings& findings) {
  const auto doubt = [&](const char* reason) {
    findings.add(Topic::kDemand, kCannotJudge, row.row, reason);
  };
  if (!has_spread(row)) return doubt("too few rounds to judge a demand");
  if (const auto least = demand.speedup_over_original) {
    const Measurement* original = index.beside(row, "original");
    if (original == nullptr) {
      doubt("a speed-up over the original is demanded, but it was not timed; pass --originals");
    } else if (!has_spread(*original)) {
      doubt("too few rounds of the original to judge a demand");
    } else {
      hold_to({"speed-up over the original", *least, true}, time_over(*original, row, index), row,
              rows, findings);
    }
  }
  if (const auto most = demand.max_floor_ratio) {
    const std::optional<Estimate> distance = time_over_floor(row);
    if (!distance) return doubt("a distance from the floor is demanded, but it has none");
    hold_to({"distance from the floor", *most, false}, *distance, row, rows, findings);
  }
}

// How many of the conditions hold before the first that does not, and what that one lacks.
using Shortfall = std::pair<int, std::string>;
constexpr int kCovered = 5;

Shortfall shortfall(const Coverage& coverage, const Check& check) {
  const Row& row = check.row;
  const std::string device = coverage.distinct_gpus ? "cuda" : coverage.device.value_or(row.device);
  if (check.status != Status::kPass && check.status != Status::kDiverges) {
    return {0, "none of its checks passed"};
  }
  if (row.device != device || !row.is_on_hardware()) return {1, "it passed only on " + row.device};
  if (coverage.backend && row.backend != coverage.backend) {
    return {2, "it passed only " + (row.backend ? "over " + *row.backend : "in a lone process")};
  }
  if (row.ranks < coverage.min_ranks) return {3, fmt::format("it passed on {} rank(s)", row.ranks)};
  if (coverage.distinct_gpus && row.shared_gpu) return {4, "its ranks shared a GPU"};
  return {kCovered, ""};
}

std::string requirement(const Coverage& coverage) {
  std::string text = "it must have passed";
  if (coverage.device && !coverage.distinct_gpus) text += " on " + *coverage.device;
  if (coverage.backend) text += " over " + *coverage.backend;
  if (coverage.min_ranks > 1 || coverage.distinct_gpus) {
    text += fmt::format(" on {} or more {}", coverage.min_ranks,
                        coverage.distinct_gpus ? "distinct GPUs" : "ranks");
  }
  return text;
}

}  // namespace

void judge_demand(const Demand& demand, const Index& index, Findings& findings) {
  std::vector<const Measurement*> rows;
  for (const Measurement& row : index.report().measurements) {
    if (!row.near_miss && glob_matches(demand.contender, row.row.contender) &&
        matches(demand.match, row.row)) {
      rows.push_back(&row);
    }
  }
  if (rows.empty()) {
    findings.add(Topic::kDemand, kCannotJudge, demand.match,
                 fmt::format("the demand matches no measurement of {}", demand.contender));
  }
  for (const Measurement* row : rows) judge_row(demand, *row, index, rows.size(), findings);
}

void judge_coverage(const Coverage& coverage, const Report& report, Findings& findings) {
  std::map<std::string, Shortfall> nearest;
  for (const Check& check : report.checks) {
    if (check.row.contender != "tuned" || !matches(coverage.match, check.row)) continue;
    Shortfall& best = nearest[check.row.utility];
    best = std::max(best, shortfall(coverage, check));
  }
  if (nearest.empty()) nearest[coverage.match] = {0, "the report has no check of it"};
  for (const auto& [utility, best] : nearest) {
    if (best.first == kCovered) continue;
    findings.add(Topic::kCoverage, kFailed, utility,
                 requirement(coverage) + ", but " + best.second);
  }
}

}  // namespace assay::bench::gate
