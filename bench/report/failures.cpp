#include "bench/report/failures.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <regex>
#include <tuple>

#include "bench/report/terminal.h"

namespace assay::bench {
namespace {

constexpr std::size_t kFailuresShown = 20, kKindsShown = 5;
// std::regex recurses for each character that it matches.
constexpr std::size_t kLongestReason = 1000;

bool says(const Check& check, const char* words) {
  return check.reason.find(words) != std::string::npos;
}

std::string heading(const Check& check) {
  std::string text = fmt::format("\n{} {}\n  {}\n", check.row.is_judged() ? "FAIL" : "WRONG",
                                 printable(check.row.id()), printable(check.reason));
  if (!check.shrunk.empty()) text += fmt::format("  {}\n", printable(check.shrunk));
  return text + fmt::format("  repeat: {}\n", printable(check.repeat.value_or("")));
}

std::string of_one_candidate(std::vector<const Check*> failed) {
  std::ranges::stable_sort(failed, [](auto* a, auto* b) { return tells_more(*a, *b); });
  std::vector<std::pair<std::string, const Check*>> kinds;
  std::map<std::string, int> alike;
  for (const Check* check : failed) {
    const std::string kind = failure_kind(check->reason);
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

}  // namespace

std::string failure_kind(const std::string& reason) {
  static const std::regex place(R"(^(rank \d+ (crashed|hung)) in [^:]*)");
  static const std::regex detail(R"(\[[\d, ]*\]|b?float\d+|-?\d[\d.]*(e[-+]?\d+)?|-(?=nan|inf))");
  return std::regex_replace(std::regex_replace(reason.substr(0, kLongestReason), place, "$1"),
                            detail, "");
}

bool was_stopped(const Check& check) {
  return check.reason.starts_with("rank ") &&
         (says(check, " hung") || says(check, "the memory cap"));
}

bool tells_more(const Check& a, const Check& b) {
  const auto order = [](const Check& check) {
    return std::tuple(check.status != Status::kFail, says(check, "expected raises"),
                      check.row.backend.has_value(), was_stopped(check));
  };
  return order(a) < order(b);
}

std::string failures_text(const Report& report) {
  std::map<std::pair<std::string, std::string>, std::vector<const Check*>> of_candidates;
  std::vector<const Check*> others;
  for (const Check& check : report.checks) {
    if (check.status != Status::kFail) continue;
    const Row& row = check.row;
    (row.contender.starts_with("candidate") ? of_candidates[{row.utility, row.contender}] : others)
        .push_back(&check);
  }
  std::string text;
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

}  // namespace assay::bench
