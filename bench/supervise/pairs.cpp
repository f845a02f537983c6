#include "bench/supervise/pairs.h"

#include <algorithm>
#include <random>

#include "bench/protocol/repeat.h"
#include "bench/report/text.h"
#include "bench/statistics/decision.h"
#include "bench/supervise/progress.h"
#include "bench/supervise/workers.h"

namespace assay::bench {
namespace {

// A pair spends this long on a row, and twice as long after each look. It goes on to kCalls in any
// case, to meet a cost that only one call in many pays.
constexpr double kSmallSeconds = 0.25, kFullSeconds = 1;
constexpr int kCalls = 16;

// Thrown when a side's workers are gone.
struct Lost {
  bool is_baseline = false;
  Problem problem;  // None at the deadline.
};

// One side's workers, which are stopped unless it is their turn.
class Side {
 public:
  Side(const Job& job, ForkServer* forks)
      : job_(job),
        workers_(
            job,
            [this](int, const event::Event& event) {
              if (const auto* timed = std::get_if<event::Timed>(&event))
                ranks_.push_back(timed->seconds);
            },
            forks) {}

  void begin_call(const Row& row) {
    ranks_.clear();
    workers_.ask(row.id());
  }

  bool has_answered(int milliseconds) {
    if (std::ssize(ranks_) == job_.world()) return true;
    if (deadline_has_passed(job_)) throw Lost();
    try {
      if (const auto fault = workers_.serve(milliseconds))
        throw Lost{job_.is_baseline, fault->problem};
    } catch (const InputError& error) {
      throw Lost{job_.is_baseline, {Kind::kHarness, error.what()}};
    }
    if (std::ssize(ranks_) == job_.world()) workers_.pause();
    return std::ssize(ranks_) == job_.world();
  }

  // The slowest rank's seconds.
  double call(const Row& row) {
    for (begin_call(row); !has_answered(50);) {
    }
    return std::ranges::max(ranks_);
  }

 private:
  const Job& job_;
  std::vector<double> ranks_;
  Workers workers_;
};

class Pairing {
 public:
  explicit Pairing(Report& report) : report_(report) {}

  // One more pair for each of these rows, which all need the same workers.
  void add_pair(Match match, std::vector<Measurement*> rows) {
    for (Job* job : {&match.ours, &match.theirs}) {
      job->step = Step::kTakeTurns;
      job->grouped = rows.front()->row.backend.has_value();
      job->options.originals.clear();
      job->options.peers = false;
      for (const Measurement* m : rows) job->only.insert(m->row.id());
    }
    std::optional<Side> ours, theirs;
    for (Measurement* m : rows) {
      progress_.show(fmt::format("pair {}: {}", m->pairs.size() + 1, m->row.id()));
      if (!ours) ours.emplace(match.ours, match.forks);
      if (!theirs) theirs.emplace(match.theirs, match.forks);
      try {
        const auto looks = std::ranges::upper_bound(kLooks, std::ssize(m->pairs)) - kLooks.begin();
        const double seconds = match.ours.options.size == "full" ? kFullSeconds : kSmallSeconds;
        m->pairs.push_back(take_turns(*ours, *theirs, m->row, seconds * (1 << looks)));
      } catch (Lost& lost) {
        theirs.reset(), ours.reset();
        if (!lost.problem) return report_.mark_cut_short();
        lost.problem.text.insert(0, "while it was paired, ");
        Check& check = (lost.is_baseline ? *report_.baseline : report_).check_of(m->row);
        check.fail(lost.problem);
        check.repeat = repeat_command(options_of(report_.environment), m->row);
        lost_.insert(m);
      }
    }
  }

  bool is_lost(const Measurement* m) const { return lost_.contains(m); }

 private:
  Pair take_turns(Side& ours, Side& theirs, const Row& row, double seconds) {
    // The first call starts the workers and builds the inputs, so both sides make it at once.
    ours.begin_call(row), theirs.begin_call(row);
    for (bool are_warm = false; !are_warm;) {
      are_warm = ours.has_answered(5);
      are_warm = theirs.has_answered(5) && are_warm;
    }
    Pair pair;
    const double start = now();
    while (pair.calls < kCalls || now() - start < seconds) {
      const bool ours_first = coin_(random_);
      const double first = (ours_first ? ours : theirs).call(row);
      const double second = (ours_first ? theirs : ours).call(row);
      pair.seconds += ours_first ? first : second;
      pair.baseline_seconds += ours_first ? second : first;
      ++pair.calls;
    }
    return {pair.seconds / pair.calls, pair.baseline_seconds / pair.calls, pair.calls};
  }

  Report& report_;
  Progress progress_;
  std::set<const Measurement*> lost_;
  std::mt19937 random_{std::random_device()()};
  std::bernoulli_distribution coin_;
};

bool is_in(const Match& match, const Row& row) {
  const std::optional<Candidate>& candidate = match.ours.candidate;
  return candidate ? candidate->name == row.contender && candidate->utility == row.utility
                   : !row.is_candidate();
}

}  // namespace

void time_in_pairs(const std::vector<Match>& matches, const ThresholdOf& threshold_of,
                   Report& report) {
  if (report.baseline->is_cut_short()) report.mark_cut_short();
  const Index baseline(*report.baseline);
  std::vector<Measurement*> open;
  for (Measurement& m : report.measurements) {
    if (!m.near_miss && baseline.trusted(m.row.id()) != nullptr) open.push_back(&m);
  }
  const std::size_t rows = open.size();
  Pairing pairing(report);
  for (int pairs = 1; pairs <= kLooks.back() && !report.is_cut_short(); ++pairs) {
    for (const Match& match : matches) {
      for (const bool on_ranks : {false, true}) {
        std::vector<Measurement*> some = open;
        std::erase_if(some, [&](auto* m) {
          return !is_in(match, m->row) || m->row.backend.has_value() != on_ranks;
        });
        if (!some.empty()) pairing.add_pair(match, some);
      }
    }
    const bool is_look = std::ranges::count(kLooks, pairs) > 0 && !report.is_cut_short();
    std::erase_if(open, [&](const Measurement* m) {
      return pairing.is_lost(m) ||
             (is_look && decide_pairs(*m, threshold_of(m->row), rows).speed != Speed::kUndecided);
    });
  }
  const Index checked(report);
  std::erase_if(report.measurements,
                [&](const Measurement& m) { return checked.check(m.row.id())->is_wrong(); });
}

}  // namespace assay::bench
