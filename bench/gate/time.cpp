#include "bench/gate/time.h"

#include "bench/report/text.h"

namespace assay::bench::gate {
namespace {

TimeChange explained(const Decision& decision, double threshold_percent, const std::string& basis,
                     const char* doubt = "too noisy") {
  if (decision.speed == Speed::kFaster) return {Change::kImproved, decision};
  if (decision.speed == Speed::kSame) return {Change::kUnchanged, decision};
  const Interval& ratio = decision.ratio;
  const std::string reason = fmt::format(
      "time {} ({} to {}) {}, with {:g}% allowed; the run could have seen a change of {:.1f}%",
      percent_change(ratio.estimate), percent_change(ratio.low), percent_change(ratio.high), basis,
      threshold_percent, (decision.resolution() - 1) * 100);
  if (decision.speed == Speed::kSlower) return {Change::kRegressed, decision, {}, reason};
  return {Change::kInconclusive, decision, {}, fmt::format("{}: {}", doubt, reason)};
}

}  // namespace

TimeChange compare_pairs(const Measurement& row, double threshold_percent, std::size_t rows) {
  if (std::ssize(row.pairs) < kLooks.front()) {
    return {.reason = fmt::format("too few pairs: {} of the {} that it takes", row.pairs.size(),
                                  kLooks.front())};
  }
  return explained(decide_pairs(row, threshold_percent, rows), threshold_percent,
                   fmt::format("in {} pairs", row.pairs.size()));
}

// Two runs met the machine in different states, so where both timed the original, a row is held
// against that. A change counts only if the row's own time shows it too.
TimeChange compare_stored(Stored after, Stored before, double threshold_percent, std::size_t rows) {
  if (!has_spread(after.row) || !has_spread(before.row)) {
    return {.reason = fmt::format("too few rounds: it takes {} in each report", kFewestRounds)};
  }
  const Estimate own = time_of(after.row, after.report) / time_of(before.row, before.report);
  const Measurement* now = after.report.beside(after.row, "original");
  const Measurement* then = before.report.beside(before.row, "original");
  if (now == nullptr || then == nullptr) {
    return explained(decide(own, threshold_percent, rows), threshold_percent,
                     "between the reports");
  }
  const Estimate relative =
      time_over(after.row, *now, after.report) / time_over(before.row, *then, before.report);
  Decision decision = decide(relative, threshold_percent, rows);
  const double threshold = 1 + threshold_percent / 100;
  const bool is_alone = decision.speed == Speed::kSlower && own.value() <= threshold;
  if (is_alone) decision.speed = Speed::kUndecided;
  if (decision.speed == Speed::kFaster && own.value() >= 1 / threshold)
    decision.speed = Speed::kSame;
  TimeChange found = explained(decision, threshold_percent, "against the original",
                               is_alone ? "the original got faster" : "too noisy");
  found.machine = own.value() / relative.value();
  return found;
}

}  // namespace assay::bench::gate
