#include "bench/gate/findings.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <tuple>

#include "bench/protocol/repeat.h"

namespace assay::bench::gate {
namespace {

bool excuses(const Waiver& waiver, const Finding& finding) {
  return std::count(waiver.topics.begin(), waiver.topics.end(), finding.topic) > 0 &&
         (glob_matches(waiver.match, finding.utility) || glob_matches(waiver.match, finding.id));
}

}  // namespace

void Findings::add(Topic topic, ExitCode code, const Row& row, std::string reason) {
  findings_.push_back({.topic = topic,
                       .code = code,
                       .id = row.id(),
                       .reason = std::move(reason),
                       .repeat = repeat_command(options_, row),
                       .utility = row.utility});
}

void Findings::add_failed(const Check& check) {
  add(Topic::kCheck, kFailed, check.row, check.reason.empty() ? "it failed" : check.reason);
  if (check.repeat) findings_.back().repeat = check.repeat;
}

void Findings::add(Topic topic, ExitCode code, const std::string& utility, std::string reason) {
  findings_.push_back({.topic = topic,
                       .code = code,
                       .id = utility,
                       .reason = std::move(reason),
                       .utility = utility});
}

void Findings::waive() {
  const std::string today = fmt::format("{:%F}", fmt::gmtime(std::time(nullptr)));
  for (const Waiver& waiver : policy_.waivers) {
    if (waiver.expires < today) {
      note(fmt::format("the waiver for '{}' expired on {}", waiver.match, waiver.expires));
      continue;
    }
    bool used = false;
    for (Finding& finding : findings_) {
      if (finding.waived || !excuses(waiver, finding)) continue;
      finding.waived = fmt::format("{} (until {})", waiver.reason, waiver.expires);
      used = true;
    }
    if (!used) note(fmt::format("the waiver for '{}' excused nothing", waiver.match));
  }
}

Verdict Findings::conclude(bool has_baseline, std::vector<RowVerdict> rows) && {
  waive();
  const auto order = [](const Finding& f) {
    return std::tuple(f.waived.has_value(), f.code, f.topic);
  };
  std::stable_sort(findings_.begin(), findings_.end(),
                   [&](const Finding& a, const Finding& b) { return order(a) < order(b); });
  const bool clear = findings_.empty() || findings_.front().waived;
  return {clear ? kPassed : findings_.front().code, has_baseline, std::move(findings_),
          std::move(rows), std::move(notes_)};
}

}  // namespace assay::bench::gate
