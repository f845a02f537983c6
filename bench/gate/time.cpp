#include "bench/gate/time.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/report/rounds.h"

namespace assay::bench::gate {
namespace {

// A pair's undisturbed rounds.
struct Rounds {
  Measurement before, after;

  explicit Rounds(Pair pair) {
    // Ranks that share cores always contend, so it is the excess over the calmer run that counts.
    const double most =
        std::min(usual_contention(*pair.before), usual_contention(*pair.after)) + kDisturbance;
    before = undisturbed(*pair.before, most);
    after = undisturbed(*pair.after, most);
  }

  bool suffice() const {
    return std::min(before.seconds.size(), after.seconds.size()) >= kFewestRounds;
  }
  bool have_pace() const { return !before.pace.empty() && !after.pace.empty(); }

  Estimate change(bool paced) const {
    if (!paced) return typical(after.seconds) / typical(before.seconds);
    return typical(ratios(after.seconds, after.pace)) /
           typical(ratios(before.seconds, before.pace));
  }

  std::optional<Estimate> floor_change(bool paced) const {
    if (before.floor_rounds.empty() || after.floor_rounds.empty()) return std::nullopt;
    const auto floor = [&](const Measurement& m) {
      Estimate estimate = typical(m.floor_rounds);
      if (m.floor_rounds.size() == 1) estimate.variance = 0;  // A report may give no more.
      return paced ? estimate / typical(m.pace) : estimate;
    };
    return floor(after) / floor(before);
  }
};

std::string shortage(Pair row, const Rounds& rounds) {
  const std::size_t fewest = std::min(row.before->seconds.size(), row.after->seconds.size());
  if (fewest < kFewestRounds) {
    return fmt::format("too few rounds: {} of the {} that it takes", fewest, kFewestRounds);
  }
  return fmt::format("too noisy: other work held the cores while {} was timed",
                     rounds.after.seconds.size() < kFewestRounds ? "this row" : "the baseline");
}

double middle(double a, double b, double c) {
  return std::clamp(a, std::min(b, c), std::max(b, c));
}

// The median change of the yardsticks. Where there are none, the floor's.
std::optional<Estimate> yardstick_change(const std::vector<Pair>& yardsticks, bool paced,
                                         const std::optional<Estimate>& floor) {
  std::vector<Estimate> changes;
  for (const Pair pair : yardsticks) {
    const Rounds rounds(pair);
    if (rounds.suffice() && (!paced || rounds.have_pace())) changes.push_back(rounds.change(paced));
  }
  if (changes.empty()) return floor;
  std::sort(changes.begin(), changes.end(), [](auto& a, auto& b) { return a.log < b.log; });
  const Estimate &low = changes[(changes.size() - 1) / 2], &high = changes[changes.size() / 2];
  return std::abs(low.log) < std::abs(high.log) ? low : high;
}

// What the yardsticks say that the machine did to a row whose own change is `own`: at least what
// they and the floor agree on, and at most what they show.
Estimate machine_change(const Estimate& own, const Estimate& yardstick,
                        const std::optional<Estimate>& floor) {
  const double agreed = middle(0, yardstick.log, floor.value_or(yardstick).log);
  const double log = middle(own.log, agreed, yardstick.log);
  return log == 0 ? Estimate{} : Estimate{log, yardstick.variance, yardstick.freedom};
}

std::string percent(double ratio) { return fmt::format("{:+.1f}%", (ratio - 1) * 100); }

}  // namespace

TimeChange compare_time(Pair row, const std::vector<Pair>& yardsticks, double threshold_percent,
                        std::size_t rows) {
  const Rounds rounds(row);
  if (!rounds.suffice()) return {.reason = shortage(row, rounds)};
  const double threshold = 1 + threshold_percent / 100;

  // A row that is far steadier than the pace does not depend on it.
  const Estimate plain = rounds.change(false);
  const bool paced = rounds.have_pace() && rounds.change(true).variance <= 9 * plain.variance;
  Estimate change = rounds.change(paced);

  const auto floor = rounds.floor_change(paced);
  if (const auto yardstick = yardstick_change(yardsticks, paced, floor)) {
    // The pace follows a row more closely than a yardstick does, so only a clear move overrules it.
    const Interval moved = yardstick->interval(kRisk, kRisk);
    if (!paced || moved.low > threshold || moved.high < 1 / threshold) {
      change = change / machine_change(change, *yardstick, floor);
    }
  }

  // One slow row fails the gate, so that risk is shared out. To pass, every row must clear its own.
  const Interval ratio = change.interval(kRisk / static_cast<double>(rows), kRisk);
  TimeChange found{Change::kUnchanged, ratio, std::exp(plain.log - change.log)};
  if (ratio.estimate < 1 / threshold && ratio.high < 1) found.change = Change::kImproved;
  if (ratio.high <= threshold) return found;

  const bool regressed = ratio.estimate > threshold && ratio.low > 1;
  found.change = regressed ? Change::kRegressed : Change::kInconclusive;
  found.reason = fmt::format(
      "{}time {} ({} to {}), with {:g}% allowed; measured {}, of which the machine explains {}",
      regressed ? "" : "too noisy: ", percent(ratio.estimate), percent(ratio.low),
      percent(ratio.high), threshold_percent, percent(std::exp(plain.log)),
      percent(std::exp(plain.log - change.log)));
  return found;
}

}  // namespace assay::bench::gate
