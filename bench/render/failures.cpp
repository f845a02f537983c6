#include "bench/render/terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "bench/report/text.h"

namespace assay::bench::render {
namespace {

constexpr std::size_t kFailuresShown = 20, kKindsShown = 5;

std::string heading(const Check& check) {
  std::string text = fmt::format("\n{} {}\n  {}\n",
                                 check.row.is_judged() ? "FAIL"
                                 : check.near_miss     ? "NEAR MISS"
                                                       : "WRONG",
                                 printable(check.row.id()), printable(check.reason));
  if (!check.shrunk.empty()) text += fmt::format("  {}\n", printable(check.shrunk));
  return text + fmt::format("  repeat: {}\n", printable(check.repeat.value_or("")));
}

std::string of_one_candidate(std::vector<const Check*> failed) {
  std::ranges::stable_sort(failed, [](auto* a, auto* b) { return tells_more(*a, *b); });
  std::vector<std::pair<std::string, const Check*>> kinds;
  std::map<std::string, int> alike;
  for (const Check* check : failed) {
    const std::string kind = check->problem().signature();
    if (alike[kind]++ == 0) kinds.emplace_back(kind, check);
  }
  std::string text = heading(*failed.front());
  std::size_t left = failed.size();
  for (std::size_t i = 0; i < std::min(kinds.size(), kKindsShown); ++i) {
    const auto& [kind, check] = kinds[i];
    const int more = alike[kind] - 1;
    left -= more + 1;
    if (i == 0 && more > 0) text += fmt::format("  {} more like it\n", more);
    if (i == 0) continue;
    text +=
        fmt::format("  also '{}'{}: {}\n", printable(check->row.case_key()),
                    more > 0 ? fmt::format(" and {} like it", more) : "", printable(check->reason));
  }
  return left == 0 ? text : text + fmt::format("  {} others; --out keeps them all\n", left);
}

std::string notes(const Report& report) {
  std::string text;
  std::size_t count = 0;
  for (const Check& check : report.checks) {
    if (check.note.empty() || ++count > kKindsShown) continue;
    text += fmt::format("\nNOTE {}\n  {}\n", printable(check.row.id()), printable(check.note));
  }
  if (count <= kKindsShown) return text;
  return text + fmt::format("\n{} more notes; --out keeps them all\n", count - kKindsShown);
}

}  // namespace

std::string failures_text(const Report& report, bool with_yardsticks) {
  std::map<std::pair<std::string, std::string>, std::vector<const Check*>> of_candidates;
  std::vector<const Check*> others;
  for (const Check& check : report.checks) {
    if (check.status != Status::kFail || !(with_yardsticks || check.row.is_judged())) continue;
    const Row& row = check.row;
    const bool is_users =
        row.is_candidate() || (row.contender == "tuned" && report.fact("catalog").is_string());
    (is_users ? of_candidates[{row.utility, row.contender}] : others).push_back(&check);
  }
  std::string text = notes(report);
  for (const auto& [candidate, failed] : of_candidates) text += of_one_candidate(failed);

  std::ranges::stable_partition(others, [](auto* check) { return check->row.is_judged(); });
  for (std::size_t i = 0; i < std::min(others.size(), kFailuresShown); ++i)
    text += heading(*others[i]);
  if (others.size() > kFailuresShown) {
    text +=
        fmt::format("\n{} more failures; --out keeps them all\n", others.size() - kFailuresShown);
  }
  return text;
}

}  // namespace assay::bench::render
