#include "bench/worker/measure/measure.h"

#include <algorithm>

#include "bench/protocol/clock.h"
#include "bench/statistics/estimate.h"
#include "bench/worker/measure/timer.h"

namespace assay::bench {
namespace {

// A round of one contender repeats the call for about this long, preparation included. Those that
// the gate judges get more of the time than their yardsticks.
constexpr double kSmallRoundSeconds = 0.03, kFullRoundSeconds = 0.1, kJudgedShare = 3;
constexpr double kMostCalls = 200;
// Of a judged row in one process, to meet a cost that only one call in many pays.
constexpr double kFewestCalls = 16;
constexpr double kLongestHeadStart = 0.05;

// More rounds are added until each judged time has this standard error, or the budget is spent.
constexpr double kWantedError = 0.007;
constexpr int kMostRounds = 200;
// Fewer can all fall within one calm or busy spell of the machine, and agree by chance.
constexpr std::size_t kFewestToSettle = 20;

struct Entry {
  const Contender* contender;
  Measurement measurement;
  int calls = 1;
  bool failed = false;

  bool is_settled() const {
    const std::vector<double>& rounds = measurement.seconds;
    if (failed || !contender->row.is_judged()) return true;
    return rounds.size() >= kFewestToSettle && mean(rounds).variance <= kWantedError * kWantedError;
  }
};

class Rounds {
 public:
  Rounds(const Worker& worker, const Task& task, const Inspect& inspect)
      : worker_(worker), task_(task), inspect_(inspect), timer_(worker, task) {}

  const Timer& timer() const { return timer_; }

  void choose_calls(Entry& entry) {
    step(entry, [&] {
      const Options& options = worker_.job.options;
      const bool is_judged = entry.contender->row.is_judged();
      timer_.warm_up(*entry.contender);
      if (worker_.job.is_baseline) return;  // Its pairs give its time.
      const double start = now();
      timer_.call(*entry.contender);
      const double fit = (options.size == "full" ? kFullRoundSeconds : kSmallRoundSeconds) *
                         (is_judged ? kJudgedShare : 1) / (now() - start);
      const double fewest = is_judged ? std::ceil(kFewestCalls / options.rounds) : 1;
      entry.calls = static_cast<int>(std::clamp(std::max(fit, fewest), 1.0, kMostCalls));
    });
    entry.calls = -static_cast<int>(worker_.ranks.max(-entry.calls));
  }

  void time_round(Entry& entry, bool last) {
    const Contender& contender = *entry.contender;
    step(entry, [&] {
      int left = entry.calls;
      const double seconds = mean_seconds(entry.calls, [&] {
        worker_.begin(task_, contender);  // The timeout is for one call.
        return timer_.call(contender, last && --left == 0);
      });
      entry.measurement.seconds.push_back(seconds);
      if (last)
        inspect_(contender, with_leeway(task_, contender, timer_.inputs(), timer_.take_result()));
      if (worker_.device.is_cpu()) return;
      const double head_start = std::min(1.5 * seconds, kLongestHeadStart);
      entry.measurement.kernel_seconds.push_back(mean_seconds(
          entry.calls / 3 + 1, [&] { return timer_.call(contender, false, head_start); }));
    });
  }

  void finish(Entry& entry) {
    step(entry, [&] {
      timer_.measure_memory(*entry.contender, entry.measurement);
      if (entry.contender->row.is_judged())
        entry.measurement.counts = timer_.count(*entry.contender);
    });
  }

 private:
  void step(Entry& entry, const std::function<void()>& work) {
    if (entry.failed) return;
    worker_.begin(task_, *entry.contender);
    try {
      work();
    } catch (const py::error_already_set& error) {
      worker_.device.synchronize();  // A fault on the device must end this step, not another's.
      inspect_(*entry.contender, {observe_exception(error.type(), text_of(error.value()))});
      entry.failed = true;
    }
    timer_.take_result();
    entry.failed = worker_.ranks.any(entry.failed);
  }

  const Worker& worker_;
  const Task& task_;
  const Inspect& inspect_;
  Timer timer_;
};

}  // namespace

Measurements measure(const Worker& worker, const Task& task,
                     const std::vector<const Contender*>& contenders, const Inspect& inspect) {
  worker.begin(task);
  Rounds rounds(worker, task, inspect);
  std::vector<Entry> entries;
  for (const Contender* contender : contenders) {
    rounds.choose_calls(entries.emplace_back(Entry{contender, {contender->row}}));
  }

  std::vector<double> floors;
  const double start = now();
  const auto wants_more = [&](int done) {
    const bool settled = std::ranges::all_of(entries, &Entry::is_settled);
    const double next_ends = (now() - start) * (done + 2) / std::max(1, done);
    return !worker.ranks.any(done + 1 >= kMostRounds || next_ends > task.budget) &&
           worker.ranks.any(!settled);
  };
  bool last = false;
  for (int round = 0; !last; ++round) {
    last = round + 1 >= worker.job.options.rounds && !wants_more(round);
    if (const auto floor = rounds.timer().floor_seconds()) floors.push_back(*floor);
    // Each round starts with another contender, so that none always follows the same one.
    for (std::size_t i = 0; i < entries.size(); ++i) {
      rounds.time_round(entries[(i + round) % entries.size()], last);
    }
  }
  const auto gpu_state = worker.device.gpu_state();

  Measurements measurements;
  for (Entry& entry : entries) {
    rounds.finish(entry);
    entry.measurement.floor_rounds = floors;
    entry.measurement.gpu_state = gpu_state;
    if (!entry.failed) measurements.emplace_back(entry.contender, entry.measurement);
  }
  return measurements;
}

}  // namespace assay::bench
