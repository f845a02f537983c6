#include "bench/worker/measure/timer.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "bench/worker/heap.h"
#include "bench/worker/measure/affinity.h"

namespace assay::bench {
namespace {

// By `read` and its kin, from any file but this one.
std::int64_t bytes_read() {
  static std::int64_t own = 0;
  std::string text, name;
  std::getline(std::ifstream("/proc/self/io"), text, '\0');
  std::int64_t all = 0;
  std::istringstream(text) >> name >> all;
  return all - std::exchange(own, own + std::ssize(text));
}

}  // namespace

Timer::Timer(const Worker& worker, const Task& task)
    : worker_(worker), task_(task), inputs_(worker, task), probe_(MemoryProbe::of(worker.device)) {
  steady_the_heap();
  if (worker.device.is_cpu()) heap_.emplace();
}

std::vector<at::Tensor> Timer::reset(bool judged) {
  take_result();
  return inputs_.renew(judged);
}

void Timer::drive(const Contender& contender) {
  result_ = inputs_.drive(spec_.timed ? spec_.timed : spec_.drive, contender);
}

// Flushing a CPU's caches takes ten times as long as a short call, and a pair's precision comes
// from the number of its calls.
void Timer::chill(const std::vector<at::Tensor>& inputs) const {
  if (takes_turns_on_cpu_ && !inputs.empty()) {
    std::ranges::for_each(inputs, evict);
  } else {
    probe_.flush_caches();
  }
}

double Timer::call(const Contender& contender, bool judged, double head_start) {
  constexpr double kShortest = 1e-9;  // A device's clock is coarse, and a time must be positive.
  std::vector<at::Tensor> inputs = reset(judged);
  if (heap_) heap_->shuffle();
  if (moves_bytes_) chill(inputs);
  inputs.clear();  // The call may free them.
  if (worker_.device.is_cpu()) yield_cores();
  if (takes_turns_on_cpu_) wait_for_room_between_ticks(1.5 * shortest_);
  worker_.device.synchronize();
  worker_.ranks.barrier();
  if (head_start > 0) worker_.device.delay(head_start);
  const double seconds = std::max(kShortest, worker_.device.seconds([&] { drive(contender); }));
  shortest_ = std::min(shortest_, seconds);
  return seconds;
}

double Timer::warm_up(const Contender& contender) {
  shortest_ = HUGE_VAL;
  const double seconds = call(contender);
  take_result();
  import("assay_worker.garbage").attr("freeze_imports")();
  return seconds;
}

void Timer::measure_memory(const Contender& contender, Measurement& into) {
  const auto counters = [&] {
    return (spec_.counters ? py::dict(spec_.counters()) : py::dict())
        .cast<std::map<std::string, double>>();
  };
  reset();
  import("gc").attr("collect")();
  const auto before = counters();
  const PeakBytes peak = worker_.device.peak_bytes([&] { drive(contender); });
  into.counters = counters();
  for (auto& [name, value] : into.counters) value -= before.at(name);
  into.host_peak_bytes = peak.host;
  into.device_peak_bytes = peak.device;
  into.bytes_moved = spec_.reads + spec_.writes;
  for (const Leaf& leaf : observe(result_)) {
    if (leaf.values.defined()) into.output_bytes += leaf.values.nbytes();
  }
}

// The lesser of two calls, since a table or a cache may happen to grow in one.
Counts Timer::count(const Contender& contender) {
  const auto totals = [&] {
    return Counts{{"collectives", worker_.ranks.collectives()},
                  {"large_allocations", worker_.device.large_allocations()},
                  {"bytes_read", bytes_read()}};
  };
  Counts least;
  for (int calls = 0; calls < 2; ++calls) {
    reset();
    Counts before = totals();
    drive(contender);
    for (const auto& [name, after] : totals()) {
      const std::int64_t count = after - before[name];
      least[name] = calls == 0 ? count : std::min(count, least[name]);
    }
  }
  return least;
}

Counts Timer::count_on_device(const Contender& contender) {
  worker_.begin(task_, contender);
  call(contender);
  reset();
  const py::cpp_function work([&] { drive(contender); });
  return import("assay_worker.device_counts")
      .attr("count")(worker_.device.torch(), work)
      .cast<Counts>();
}

std::optional<double> Timer::floor_seconds() const {
  if (!moves_bytes_) return std::nullopt;
  worker_.begin(task_);
  const bool writes = worker_.ranks.any(spec_.writes > 0);
  double floor =
      (spec_.reads + spec_.writes) / (writes ? probe_.copy_bandwidth() : probe_.read_bandwidth());
  const bool is_cpu = worker_.device.is_cpu();
  if (is_cpu && spec_.new_bytes > 0) floor += spec_.new_bytes / probe_.new_page_bandwidth();
  if (!is_cpu && spec_.uploads > 0)
    floor = std::max(floor, spec_.uploads / probe_.link_bandwidth());
  if (spec_.flops == 0) return floor;
  return std::max(floor,
                  spec_.flops / probe_.flops(spec_.source.attr("dtype").cast<at::ScalarType>()));
}

}  // namespace assay::bench
