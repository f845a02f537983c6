#include "bench/gate/time.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/report/rounds.h"

namespace assay::bench::gate {
namespace {

// Contenders stray this far from the pace between runs of one build.
constexpr double kSlightest = 0.04;
// A pace that moves by this factor is far outside the rounds to which its power was fitted.
constexpr double kUpheaval = 1.5;

// A pair's undisturbed rounds.
struct Rounds {
  Measurement before, after;

  explicit Rounds(Pair pair) {
    // Ranks that share cores always contend, so it is the excess over the calmer run that counts.
    const double most =
        std::min(usual_contention(*pair.before), usual_contention(*pair.after)) + kDisturbance;
    before = undisturbed(*pair.before, most);
    after = undisturbed(*pair.after, most);
    std::erase_if(before.paces, [&](const auto& job) { return !after.paces.contains(job.first); });
    std::erase_if(after.paces, [&](const auto& job) { return !before.paces.contains(job.first); });
  }

  bool suffice() const {
    return std::min(before.seconds.size(), after.seconds.size()) >= kFewestRounds;
  }
  bool have_pace() const { return !before.paces.empty(); }

  Estimate change(bool paced) const {
    if (!paced || !have_pace()) return typical_time(after) / typical_time(before);
    return Response({bench::paced(after), bench::paced(before)}).ratio(0, 1);
  }

  // After an upheaval, code may feel any pace in full, or none. This says if that could explain it.
  bool upheaval_explains(double log) const {
    double least = 0, most = 0;
    for (const auto& [job, times] : after.paces) {
      const double moved = typical(times).log - typical(before.paces.at(job)).log;
      least = std::min(least, moved);
      most = std::max(most, moved);
    }
    return std::max(most, -least) > std::log(kUpheaval) && log <= most;
  }

  std::optional<Estimate> floor_change(bool paced) const {
    if (before.floor_rounds.empty() || after.floor_rounds.empty()) return std::nullopt;
    const auto floor = [&](const Measurement& m) {
      const Estimate estimate = typical_floor(m);
      if (!paced) return estimate;
      const auto memory = m.paces.find("memory");
      return estimate / typical_in(m, (memory == m.paces.end() ? m.paces.begin() : memory)->second);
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

// Whether it is surely beyond the threshold, either way.
bool is_past(const Estimate& change, double threshold) {
  const Interval moved = change.interval(kRisk, kRisk);
  return moved.low > threshold || moved.high < 1 / threshold;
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
  std::optional<Estimate> theirs;
  bool floor_leads = false;

  Testimony(const Witnesses& witnesses, const std::optional<Estimate>& floor, bool paced)
      : theirs(median_change(witnesses.theirs, paced)) {
    const auto hear = [&](const std::optional<Estimate>& change) {
      if (change) changes.push_back(*change);
    };
    const auto of = [&](const std::optional<Pair>& pair) {
      return pair ? median_change({*pair}, paced) : std::nullopt;
    };
    hear(theirs);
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
    // The paces follow a row more closely than a yardstick does, so only a clear move adds to them.
    if (paced && !is_past(yardstick, threshold)) {
      const Interval moved = yardstick.interval(kRisk, kRisk);
      const bool clear = (moved.low > 1 || moved.high < 1) && std::abs(agreed) > kSlightest;
      log = clear ? agreed : 0;
    }
    return log == 0 ? Estimate{} : Estimate{log, yardstick.variance, yardstick.freedom};
  }

  // Whether a witness besides the yardstick saw over half of it.
  bool confirms(double machine) const {
    const auto moved = [&](const Estimate& other) { return other.log / machine > 0.5; };
    return changes.size() > 1 && std::any_of(changes.begin() + 1, changes.end(), moved);
  }

  // One witness cannot blame a row, nor excuse it against two. The floor cannot against one.
  bool supports(double machine) const {
    if (changes.size() < 2) return machine >= 0;
    return confirms(machine) || (changes.size() == 2 && !floor_leads);
  }
};

// Code can move the pace that follows it, as when it lets the vector units go to sleep. Contenders
// take turns on one machine, so a move beside this row alone is the row's doing. This is its size.
double own_pace_factor(Pair row, const Witnesses& witnesses, const std::string& job) {
  std::vector<Pair> others = witnesses.theirs;
  if (witnesses.aten) others.push_back(*witnesses.aten);
  const auto took_turns = [&](const Measurement* a, const Measurement* b) {
    return a->anchor_seconds.empty() && a->paces.contains(job) && b->paces.contains(job) &&
           a->paces.at(job).size() >= kFewestRounds &&
           a->paces.at(job).size() == b->paces.at(job).size();
  };
  const auto beside = [&](const Measurement* a, const Measurement* b) {
    return typical_in(*a, ratios(a->paces.at(job), b->paces.at(job)));
  };
  std::optional<double> agreed;
  for (const Pair other : others) {
    if (!took_turns(row.before, other.before) || !took_turns(row.after, other.after)) continue;
    const Estimate apart = beside(row.after, other.after) / beside(row.before, other.before);
    const Interval range = apart.interval(kRisk, kRisk);
    if (range.low <= 1 + kSlightest && range.high >= 1 - kSlightest) return 1;
    agreed = middle(0, apart.log, agreed.value_or(apart.log));
  }
  return std::exp(agreed.value_or(0));
}

// Without what the row itself did to its paces.
Measurement with_fair_paces(Pair row, const Witnesses& witnesses) {
  Measurement after = *row.after;
  for (auto& [job, times] : after.paces) {
    const double own_factor = own_pace_factor(row, witnesses, job);
    for (double& time : times) time /= own_factor;
  }
  return after;
}

// A yardstick feels some of what the fixed jobs miss, so its rounds serve as one more pace.
Estimate change_beside(Pair yardstick, Measurement before, Measurement after) {
  before.paces["the yardstick"] = yardstick.before->seconds;
  after.paces["the yardstick"] = yardstick.after->seconds;
  return Rounds({&before, &after}).change(true);
}

// Ranks wait for each other, as their yardstick does and no fixed job can. Fitted powers would
// credit too little of a busy machine, so each round is simply divided by the yardstick's.
Estimate change_over(Pair yardstick, Measurement before, Measurement after) {
  before.seconds = ratios(before.seconds, yardstick.before->seconds);
  after.seconds = ratios(after.seconds, yardstick.after->seconds);
  return Rounds({&before, &after}).change(false);
}

// A row and its yardstick may follow the paces differently. So beyond them, the machine is credited
// with no more than the yardstick `moved` beyond them. What that cuts off widens the interval.
Estimate limit_credit(const Estimate& change, const Estimate& own, const Estimate& moved) {
  const double log = middle(change.log, own.log, own.log - moved.log);
  const double doubt = std::min(std::pow(log - change.log, 2), own.variance);
  return {log, change.variance + doubt, change.freedom};
}

bool rounds_pair_up(Pair a, Pair b) {
  return a.before->seconds.size() == b.before->seconds.size() &&
         a.after->seconds.size() == b.after->seconds.size();
}

std::string percent(double ratio) { return fmt::format("{:+.1f}%", (ratio - 1) * 100); }

}  // namespace

TimeChange compare_time(Pair row, const Witnesses& witnesses, double threshold_percent,
                        std::size_t rows) {
  const Measurement fair = with_fair_paces(row, witnesses);
  const Rounds rounds({row.before, &fair});
  if (!rounds.suffice()) return {.reason = shortage(row, rounds)};
  const double threshold = 1 + threshold_percent / 100;

  // Where the rounds cannot show how a row follows its paces, a yardstick is the better guide.
  const Estimate plain = rounds.change(false), adjusted = rounds.change(true);
  const bool has_yardstick = !witnesses.theirs.empty() || witnesses.aten;
  const bool paced =
      rounds.have_pace() && (!has_yardstick || adjusted.variance <= 9 * plain.variance);
  const Estimate& own = paced ? adjusted : plain;
  const Testimony testimony(witnesses, rounds.floor_change(paced), paced);
  const Estimate machine = testimony.machine(own, paced, threshold);
  Estimate change = machine.log == 0 ? own : own / machine;
  bool divided = false;
  if (paced && !witnesses.theirs.empty() && fair.anchor_seconds.empty()) {
    const Pair first = witnesses.theirs.front();
    const auto moved =
        witnesses.theirs.size() == 1 ? testimony.theirs : median_change({first}, true);
    // A move past the threshold may well be the yardstick's own doing.
    if (moved && !is_past(*moved, threshold)) {
      divided = fair.row.ranks > 1 && rounds_pair_up(row, first);
      const Estimate closer = divided
                                  ? limit_credit(change_over(first, *row.before, fair), own, *moved)
                                  : change_beside(first, *row.before, fair);
      // A fit cannot see a step between the reports, so against one it must be much the surer.
      const double most = (machine.log == 0 ? 2 : 0.5) * change.variance;
      if (divided || closer.variance <= most) change = closer;
    }
  }

  // One slow row fails the gate, so that risk is shared out. To pass, every row must clear its own.
  const Interval ratio = change.interval(kRisk / static_cast<double>(rows), kRisk);
  TimeChange found{Change::kInconclusive, ratio, std::exp(plain.log - change.log)};
  const bool slower = ratio.estimate > threshold;
  std::string doubt = "too noisy: ";
  const double credit = own.log - change.log;
  const bool supported = divided ? testimony.confirms(credit) : testimony.supports(credit);
  if (slower != (std::exp(own.log) > threshold) && !supported) {
    doubt = "one yardstick moved alone: ";
  } else if (slower && !paced && !witnesses.theirs.empty() && !testimony.theirs) {
    doubt = "its yardstick has too few undisturbed rounds: ";
  } else if (slower && rounds.upheaval_explains(plain.log - std::log(threshold))) {
    doubt = "the machine changed too much: ";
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
