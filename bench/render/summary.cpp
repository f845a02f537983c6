#include "bench/render/summary.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <ranges>
#include <set>

#include "bench/protocol/options.h"
#include "bench/render/text.h"

namespace assay::bench::render {
namespace {

bool counts_as_coverage(const Check& check) {
  return check.row.is_judged() && check.status != Status::kSkipped;
}

std::string comparison_totals(const gate::Verdict& verdict) {
  if (!verdict.has_baseline) {
    return "There is no baseline, so nothing was compared: a slowdown would not show.";
  }
  if (verdict.rows.empty()) return "Nothing could be compared with the baseline.";
  std::map<gate::Change, std::size_t> counts;
  for (const gate::RowVerdict& row : verdict.rows) ++counts[row.change];
  std::vector<std::string> parts;
  for (const auto& [change, count] : counts | std::views::reverse) {
    parts.push_back(fmt::format("{} {}", fmt::group_digits(count), gate::name_of(change)));
  }
  return fmt::format("Rows against the baseline: {}.", fmt::join(parts, ", "));
}

}  // namespace

std::string check_totals(const Report& report) {
  std::map<Status, std::size_t> counts;
  std::set<std::string> utilities;
  std::size_t wrong_yardsticks = 0;
  for (const Check& check : report.checks) {
    utilities.insert(check.row.utility);
    if (check.row.is_judged() || check.status == Status::kSkipped) {
      ++counts[check.status];
    } else if (check.status == Status::kFail) {
      ++wrong_yardsticks;
    }
  }
  std::string text = fmt::format(
      "{} passed, {} failed and {} skipped, over {}.",
      counted(counts[Status::kPass] + counts[Status::kDiverges], "check"),
      fmt::group_digits(counts[Status::kFail]), fmt::group_digits(counts[Status::kSkipped]),
      counted(utilities.size(), "utility", "utilities"));
  if (counts[Status::kDiverges] > 0) {
    text += fmt::format(" In {} of the passes the original is wrong, as declared.",
                        fmt::group_digits(counts[Status::kDiverges]));
  }
  if (wrong_yardsticks > 0) {
    text += fmt::format(" {} of originals or peers failed, which is only reported.",
                        counted(wrong_yardsticks, "check"));
  }
  return text;
}

std::string headline(const gate::Verdict& verdict) {
  std::string name = gate::name_of(verdict.code);
  name.front() = static_cast<char>(std::toupper(name.front()));
  return name;
}

std::vector<std::string> totals(const Runs& runs) {
  return {check_totals(runs.subject().report), comparison_totals(runs.verdict)};
}

std::string standing_of(const gate::Finding& finding) {
  return finding.waived ? "waived" : gate::name_of(finding.code);
}

std::vector<std::string> gaps(const Report& report) {
  std::vector<std::string> found = narrowing_of(report.environment);
  const auto only = [&](const char* sentence) {
    found.emplace_back(sentence);
    return found;
  };
  std::size_t on_cpu = 0, on_gpu = 0, over_nccl = 0, on_ranks = 0, sharing = 0, across_gpus = 0;
  bool originals_ran = false;
  for (const Check& check : report.checks) {
    const Row& row = check.row;
    originals_ran |= row.contender == "original" && check.status != Status::kSkipped;
    if (!counts_as_coverage(check)) continue;
    if (!row.is_on_hardware())
      return only("This is a rehearsal. Nothing ran on a GPU, or as on a CPU.");
    ++(row.device == "cuda" ? on_gpu : on_cpu);
    over_nccl += row.backend == "nccl";
    on_ranks += row.ranks > 1;
    sharing += row.shared_gpu;
    across_gpus += row.backend == "nccl" && row.ranks > 1 && !row.shared_gpu;
  }
  if (on_cpu + on_gpu == 0) return only("No check of assay's own code ran at all.");
  std::size_t few_rounds = 0;
  for (const Measurement& measurement : report.measurements) {
    originals_ran |= measurement.row.contender == "original";
    few_rounds += measurement.seconds.size() < kFewestRounds;
  }

  const auto add = [&](bool holds, const std::string& sentence) {
    if (holds) found.push_back(sentence);
  };
  add(report.is_cut_short(), "The deadline passed before the run had finished.");
  add(on_gpu == 0, "Nothing ran on a GPU.");
  add(on_cpu == 0, "Nothing ran on a CPU.");
  add(over_nccl == 0, "Nothing ran over NCCL.");
  add(over_nccl > 0 && across_gpus == 0, "NCCL never ran between two distinct GPUs.");
  add(on_ranks == 0, "Nothing ran on more than one rank.");
  add(sharing > 0, counted(sharing, "check") + " ran on ranks that shared one GPU.");
  add(!originals_ran, "The originals did not run live, and were not timed.");
  add(report.measurements.empty(), "Nothing was timed, and no memory was measured.");
  add(few_rounds > 0, fmt::format("{} had fewer than {} rounds, too few to show a spread.",
                                  counted(few_rounds, "measurement"), kFewestRounds));
  add(report.environment.contains("size") && report.environment["size"] == "small",
      "The full-size workloads did not run.");
  return found;
}

std::vector<Skips> skips_by_reason(const Report& report) {
  std::map<std::string, std::pair<std::size_t, std::set<std::string>>> by_reason;
  for (const Check& check : report.checks) {
    if (check.status != Status::kSkipped) continue;
    auto& [count, utilities] = by_reason[check.reason.empty() ? "no reason given" : check.reason];
    ++count;
    utilities.insert(check.row.utility);
  }
  std::vector<Skips> groups;
  groups.reserve(by_reason.size());
  for (const auto& [reason, group] : by_reason) {
    groups.push_back({reason, group.first, {group.second.begin(), group.second.end()}});
  }
  std::ranges::stable_sort(groups, std::greater(), &Skips::count);
  return groups;
}

std::vector<std::string> never_checked(const Report& report) {
  std::vector<std::string> sentences = gaps(report);
  for (const Skips& skips : skips_by_reason(report)) {
    sentences.push_back(fmt::format("{} skipped: {}.", fmt::group_digits(skips.count),
                                    one_line(skips.reason, 400)));
  }
  return sentences;
}

std::vector<std::string> unchecked_utilities(const Report& report) {
  std::map<std::string, bool> checked;
  for (const Check& check : report.checks) checked[check.row.utility] |= counts_as_coverage(check);
  std::vector<std::string> names;
  for (const auto& [name, ran] : checked) {
    if (!ran) names.push_back(name);
  }
  return names;
}

}  // namespace assay::bench::render
