#include "bench/measure/measure.h"

#include <algorithm>
#include <chrono>
#include <optional>

#include "bench/measure/contention.h"
#include "bench/measure/heap.h"
#include "bench/measure/layout.h"
#include "bench/measure/pace.h"
#include "bench/measure/timing.h"
#include "bench/report/rounds.h"
#include "bench/verify/timed_inputs.h"

namespace assay::bench {
namespace {

// A round of one contender repeats the call for about this long, preparation included. Those that
// the gate judges get more of the time than their yardsticks.
constexpr double kSmallRoundSeconds = 0.03, kFullRoundSeconds = 0.1, kJudgedShare = 3;
constexpr double kMostCalls = 200;
constexpr double kLongestHeadStart = 0.05;

// More rounds are added until each judged time has this standard error, or the budget is spent.
constexpr double kWantedError = 0.007;
constexpr int kMostRounds = 200;
// Fewer can all fall within one calm or busy spell of the machine, and agree by chance.
constexpr std::size_t kFewestToSettle = 20;

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

struct Entry {
  const Contender* contender;
  Measurement measurement;
  int calls = 1;
  double latest_seconds = 0;
  bool failed = false;

  bool is_settled() const {
    if (failed || !contender->row.is_judged()) return true;
    const Measurement calm = undisturbed(measurement, usual_contention(measurement) + kDisturbance);
    if (calm.seconds.size() < kFewestToSettle) return false;
    return Response({paced(calm)}).level(0).variance <= kWantedError * kWantedError;
  }
};

class Bench {
 public:
  Bench(const Worker& worker, const Task& task, const Inspect& inspect)
      : worker_(worker),
        task_(task),
        inspect_(inspect),
        inputs_(worker, task),
        probe_(MemoryProbe::of(worker.device)),
        drive_(task.spec.attr(task.spec.attr("timed").is_none() ? "drive" : "timed")),
        reads_(task.spec.attr("reads").cast<std::int64_t>()),
        writes_(task.spec.attr("writes").cast<std::int64_t>()) {}

  // Also warms the contender up.
  void choose_calls(Entry& entry) {
    step(entry, [&] {
      const auto start = std::chrono::steady_clock::now();
      entry.latest_seconds = timed_call(entry);
      double length = worker_.job.size == "full" ? kFullRoundSeconds : kSmallRoundSeconds;
      if (entry.contender->row.is_judged()) length *= kJudgedShare;
      entry.calls = static_cast<int>(std::clamp(length / seconds_since(start), 1.0, kMostCalls));
    });
    entry.calls = -static_cast<int>(worker_.ranks.max(-entry.calls));
  }

  void rest() const {
    if (on_cpu_) give_up_the_cores();
  }

  void time_round(Entry& entry, bool last) {
    step(entry, [&] {
      if (!on_cpu_) entry.measurement.kernel_seconds.push_back(time_kernels(entry));
      const ContentionWatch contention;
      pace_ = {};
      int left = entry.calls;
      entry.latest_seconds =
          median_seconds(entry.calls, [&] { return timed_call(entry, last && --left == 0); });
      entry.measurement.seconds.push_back(entry.latest_seconds);
      pace_.add_round_to(entry.measurement.paces);
      entry.measurement.contention.push_back(contention.share());
      if (last) inspect_(*entry.contender, with_leeway(task_, *entry.contender, inputs_, result_));
    });
  }

  void measure_memory(Entry& entry) {
    step(entry, [&] {
      Measurement& measurement = entry.measurement;
      reset();
      import("gc").attr("collect")();
      const auto before = counters();
      const PeakBytes peak =
          worker_.device.peak_bytes([&] { result_ = inputs_.drive(drive_, *entry.contender); });
      measurement.counters = counters();
      for (auto& [name, value] : measurement.counters) value -= before.at(name);
      measurement.host_peak_bytes = peak.host;
      measurement.device_peak_bytes = peak.device;
      measurement.bytes_moved = reads_ + writes_;
      for (const Leaf& leaf : observe(result_)) {
        if (leaf.values.defined()) measurement.output_bytes += leaf.values.nbytes();
      }
    });
  }

  // All ranks measure at once, so each gets its share of a machine's bandwidth.
  std::optional<double> floor_seconds() const {
    if (!moves_bytes_) return std::nullopt;
    worker_.begin(task_);
    const bool writes = worker_.ranks.any(writes_ > 0);
    const double in_memory =
        (reads_ + writes_) / (writes ? probe_.copy_bandwidth() : probe_.read_bandwidth());
    const auto uploads = task_.spec.attr("uploads").cast<std::int64_t>();
    if (on_cpu_ || uploads == 0) return in_memory;
    return std::max(in_memory, uploads / probe_.link_bandwidth());
  }

 private:
  void step(Entry& entry, const std::function<void()>& work) {
    if (entry.failed) return;
    worker_.begin(task_, *entry.contender);
    try {
      work();
    } catch (const py::error_already_set& error) {
      worker_.device.synchronize();  // A fault on the device must end this step, not another's.
      inspect_(*entry.contender, observe_exception(error.type(), text_of(error.value())));
      entry.failed = true;
    }
    result_ = py::none();
    entry.failed = worker_.ranks.any(entry.failed);
  }

  void reset(bool judged = false) {
    result_ = py::none();
    inputs_.renew(judged);
    if (const py::object reset = task_.spec.attr("reset"); !reset.is_none()) inputs_.apply(reset);
  }

  // The host gets a head start of a whole call, so the device never waits for a launch.
  double time_kernels(const Entry& entry) {
    const double head_start = std::min(1.5 * entry.latest_seconds, kLongestHeadStart);
    return median_seconds(entry.calls / 3 + 1,
                          [&] { return timed_call(entry, false, head_start); });
  }

  double timed_call(const Entry& entry, bool judged = false, double head_start = 0) {
    reset(judged);
    if (heap_) heap_->shuffle();
    if (on_cpu_ && moves_bytes_) pace_.before_flush();
    if (moves_bytes_) probe_.flush_caches();
    if (on_cpu_) pace_.before_call();
    worker_.device.synchronize();
    worker_.ranks.barrier();
    if (head_start > 0) worker_.device.delay(head_start);
    const double seconds =
        worker_.device.seconds([&] { result_ = inputs_.drive(drive_, *entry.contender); });
    if (on_cpu_) pace_.after_call();
    return seconds;
  }

  std::map<std::string, double> counters() const {
    const py::object read = task_.spec.attr("counters");
    return (read.is_none() ? py::dict() : py::dict(read())).cast<std::map<std::string, double>>();
  }

  const Worker& worker_;
  const Task& task_;
  const Inspect& inspect_;
  TimedInputs inputs_;
  MemoryProbe& probe_;
  const py::object drive_;
  const std::int64_t reads_, writes_;
  const bool moves_bytes_ = worker_.ranks.any(reads_ + writes_ > 0);
  const bool on_cpu_ = worker_.device.is_cpu();
  std::optional<HeapShuffle> heap_ = on_cpu_ ? std::make_optional<HeapShuffle>() : std::nullopt;
  PaceWatch pace_;     // Of this round.
  py::object result_;  // Freed outside the timed call.
};

}  // namespace

std::vector<Measurement> measure(const Worker& worker, const Task& task,
                                 const std::vector<const Contender*>& contenders,
                                 const Inspect& inspect) {
  if (contenders.empty()) return {};
  worker.begin(task);
  steady_the_heap();
  Bench bench(worker, task, inspect);
  std::vector<Entry> entries;
  for (const Contender* contender : contenders) {
    bench.choose_calls(entries.emplace_back(Entry{contender, {contender->row}}));
  }

  std::vector<double> floors;
  const auto start = std::chrono::steady_clock::now();
  const auto wants_more = [&](int rounds) {
    const bool settled =
        std::all_of(entries.begin(), entries.end(), std::mem_fn(&Entry::is_settled));
    const double next_ends = seconds_since(start) * (rounds + 2) / std::max(1, rounds);
    return !worker.ranks.any(rounds + 1 >= kMostRounds || next_ends > task.budget) &&
           worker.ranks.any(!settled);
  };
  bool last = false;
  for (int round = 0; !last; ++round) {
    last = round + 1 >= worker.job.rounds && !wants_more(round);
    bench.rest();
    if (const auto floor = bench.floor_seconds()) floors.push_back(*floor);
    // Each round starts with another contender, so that none always follows the same one.
    for (std::size_t i = 0; i < entries.size(); ++i) {
      bench.time_round(entries[(i + round) % entries.size()], last);
    }
  }
  const auto gpu_state = worker.device.gpu_state();

  std::vector<Measurement> measurements;
  for (Entry& entry : entries) {
    bench.measure_memory(entry);
    entry.measurement.floor_rounds = floors;
    entry.measurement.gpu_state = gpu_state;
    if (!entry.failed) measurements.push_back(entry.measurement);
  }
  return measurements;
}

}  // namespace assay::bench
