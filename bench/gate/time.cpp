#include "bench/gate/time.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/report/rounds.h"

namespace assay::bench::gate {
namespace {

// Contenders stray this far from the pace between runs of one build.
constexpr double kSlightest = 0.04;
// An exponent with a larger standard error says less than assuming 1 does.
constexpr double kVaguest = 0.5;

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
    // Some code suffers more from a busy machine than the pace does. The rounds show how much, but
    // only for paces like their own.
    Response fit = response({before.seconds, before.pace}, {after.seconds, after.pace});
    const double shift = (typical(after.pace) / typical(before.pace)).log;
    if (std::abs(shift) > 2 * fit.cause_spread || fit.variance > kVaguest * kVaguest) fit = {};
    const auto corrected = [&](const Measurement& m) {
      std::vector<double> slowness = m.pace;
      for (double& pace : slowness) pace = std::pow(pace / before.pace[0], fit.exponent);
      return typical(ratios(m.seconds, slowness));
    };
    Estimate ratio = corrected(after) / corrected(before);
    ratio.variance += fit.variance * shift * shift;
    return ratio;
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

// The median change of those that have enough rounds.
std::optional<Estimate> median_change(const std::vector<Pair>& pairs, bool paced) {
  std::vector<Estimate> changes;
  for (const Pair pair : pairs) {
    const Rounds rounds(pair);
    if (rounds.suffice() && (!paced || rounds.have_pace())) changes.push_back(rounds.change(paced));
  }
  if (changes.empty()) return std::nullopt;
  std::sort(changes.begin(), changes.end(), [](auto& a, auto& b) { return a.log < b.log; });
  const Estimate &low = changes[(changes.size() - 1) / 2], &high = changes[changes.size() / 2];
  return std::abs(low.log) < std::abs(high.log) ? low : high;
}

// How each witness changed, the most trusted first. That one is the yardstick.
struct Testimony {
  std::vector<Estimate> changes;
  bool floor_leads = false;

  Testimony(const Witnesses& witnesses, const std::optional<Estimate>& floor, bool paced) {
    const auto hear = [&](const std::optional<Estimate>& change) {
      if (change) changes.push_back(*change);
    };
    const auto of = [&](const std::optional<Pair>& pair) {
      return pair ? median_change({*pair}, paced) : std::nullopt;
    };
    hear(median_change(witnesses.theirs, paced));
    const bool aten_leads = changes.empty();
    if (aten_leads) hear(of(witnesses.aten));
    floor_leads = changes.empty();
    hear(floor);
    if (!aten_leads) hear(of(witnesses.aten));
    if (!changes.empty()) hear(of(witnesses.tuned));
  }

  // What the machine did to a row whose own change is `own`: at least what the first two witnesses
  // agree on, and at most what the yardstick shows.
  Estimate machine(const Estimate& own, bool paced, double threshold) const {
    if (changes.empty()) return {};
    const Estimate& yardstick = changes.front();
    const double agreed = middle(0, yardstick.log, changes[changes.size() > 1 ? 1 : 0].log);
    double log = middle(own.log, agreed, yardstick.log);
    if (paced) {
      // The pace follows a row more closely than a yardstick does, so only a clear move adds to it.
      const Interval moved = yardstick.interval(kRisk, kRisk);
      if (moved.low <= threshold && moved.high >= 1 / threshold) {
        const bool clear = (moved.low > 1 || moved.high < 1) && std::abs(agreed) > kSlightest;
        log = clear ? agreed : 0;
      }
    }
    return log == 0 ? Estimate{} : Estimate{log, yardstick.variance, yardstick.freedom};
  }

  // One witness cannot blame a row, nor excuse it against two. The floor cannot against one.
  bool supports(double machine) const {
    if (changes.size() < 2) return machine >= 0;
    const auto moved = [&](const Estimate& other) { return other.log / machine > 0.5; };
    return std::any_of(changes.begin() + 1, changes.end(), moved) ||
           (changes.size() == 2 && !floor_leads);
  }
};

// Code can move the pace that follows it, as when it lets the vector units go to sleep. Contenders
// take turns on one machine, so a move beside this row alone is the row's doing. This is its size.
double own_pace_factor(Pair row, const Witnesses& witnesses) {
  std::vector<Pair> others = witnesses.theirs;
  if (witnesses.aten) others.push_back(*witnesses.aten);
  const auto took_turns = [](const Measurement* a, const Measurement* b) {
    return a->anchor_seconds.empty() && a->pace.size() >= kFewestRounds &&
           a->pace.size() == b->pace.size();
  };
  std::optional<double> agreed;
  for (const Pair other : others) {
    if (!took_turns(row.before, other.before) || !took_turns(row.after, other.after)) continue;
    const Estimate apart = typical(ratios(row.after->pace, other.after->pace)) /
                           typical(ratios(row.before->pace, other.before->pace));
    const Interval range = apart.interval(kRisk, kRisk);
    if (range.low <= 1 + kSlightest && range.high >= 1 - kSlightest) return 1;
    agreed = middle(0, apart.log, agreed.value_or(apart.log));
  }
  return std::exp(agreed.value_or(0));
}

std::string percent(double ratio) { return fmt::format("{:+.1f}%", (ratio - 1) * 100); }

}  // namespace

TimeChange compare_time(Pair row, const Witnesses& witnesses, double threshold_percent,
                        std::size_t rows) {
  Rounds rounds(row);
  if (!rounds.suffice()) return {.reason = shortage(row, rounds)};
  const double own_factor = own_pace_factor(row, witnesses);
  for (double& pace : rounds.after.pace) pace /= own_factor;
  const double threshold = 1 + threshold_percent / 100;

  // A row that is far steadier than the pace does not depend on it.
  const Estimate plain = rounds.change(false);
  const bool paced = rounds.have_pace() && rounds.change(true).variance <= 9 * plain.variance;
  const Estimate own = rounds.change(paced);
  const Testimony testimony(witnesses, rounds.floor_change(paced), paced);
  const Estimate machine = testimony.machine(own, paced, threshold);
  const Estimate change = machine.log == 0 ? own : own / machine;

  // One slow row fails the gate, so that risk is shared out. To pass, every row must clear its own.
  const Interval ratio = change.interval(kRisk / static_cast<double>(rows), kRisk);
  TimeChange found{Change::kInconclusive, ratio, std::exp(plain.log - change.log)};
  const bool slower = ratio.estimate > threshold;
  std::string doubt = "too noisy: ";
  if (slower != (std::exp(own.log) > threshold) && !testimony.supports(machine.log)) {
    doubt = "one yardstick moved alone: ";
  } else if (slower && !paced && !witnesses.theirs.empty() &&
             !median_change(witnesses.theirs, paced)) {
    doubt = "its yardstick has too few undisturbed rounds: ";
  } else if (ratio.high <= threshold) {
    const bool faster = ratio.estimate < 1 / threshold && ratio.high < 1;
    found.change = faster ? Change::kImproved : Change::kUnchanged;
    return found;
  } else if (slower && ratio.low > std::sqrt(threshold)) {
    found.change = Change::kRegressed;
    doubt.clear();
  }
  found.reason = fmt::format(
      "{}time {} ({} to {}), with {:g}% allowed; measured {}, of which the machine explains {}",
      doubt, percent(ratio.estimate), percent(ratio.low), percent(ratio.high), threshold_percent,
      percent(std::exp(plain.log)), percent(std::exp(plain.log - change.log)));
  return found;
}

}  // namespace assay::bench::gate
