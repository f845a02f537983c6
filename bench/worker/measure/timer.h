#pragma once

#include <cmath>
#include <optional>

#include "bench/worker/measure/layout.h"
#include "bench/worker/measure/timing.h"
#include "bench/worker/verify/timed_inputs.h"

namespace assay::bench {

// Calls the contenders of one workload, to time and to count. Every rank must make the same calls.
class Timer {
 public:
  Timer(const Worker& worker, const Task& task);

  const Task& task() const { return task_; }
  const Inputs& inputs() const { return inputs_; }

  // The seconds of one call, from cold caches. A `judged` one gets the last values of TimedInputs.
  // With a `head_start`, the device is held back for so long, and never waits for a launch.
  double call(const Contender& contender, bool judged = false, double head_start = 0);
  // A contender's first call, which may import modules.
  double warm_up(const Contender& contender);
  // The latest call's, which was kept so that freeing it is not timed.
  py::object take_result() { return std::exchange(result_, py::none()); }

  // Each of these makes calls of its own.
  void measure_memory(const Contender& contender, Measurement& into);
  Counts count(const Contender& contender);
  Counts count_on_device(const Contender& contender);

  // All ranks measure at once, so each gets its share of a machine's bandwidth.
  std::optional<double> floor_seconds() const;

 private:
  std::vector<at::Tensor> reset(bool judged = false);
  void chill(const std::vector<at::Tensor>& inputs) const;
  void drive(const Contender& contender);

  const Worker& worker_;
  const Task& task_;
  const Case& spec_ = task_.spec;
  TimedInputs inputs_;
  MemoryProbe& probe_;
  const bool moves_bytes_ = worker_.ranks.any(spec_.reads + spec_.writes > 0);
  const bool takes_turns_on_cpu_ = worker_.job.step == Step::kTakeTurns && worker_.device.is_cpu();
  double shortest_ = HUGE_VAL;  // Of the calls since the last warm-up.
  std::optional<HeapShuffle> heap_;
  py::object result_;
};

}  // namespace assay::bench
