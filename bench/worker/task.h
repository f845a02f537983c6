#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/worker/case.h"
#include "bench/worker/device.h"
#include "bench/worker/ranks.h"

namespace assay::bench {

struct Contender {
  Row row;
  py::object function;
  std::string skip;  // Why it does not run on this task, if it does not.

  bool is_guest() const { return row.is_candidate() || row.is_peer(); }
};

// One case of the catalog, and who runs it.
struct Task {
  std::string name;
  Case spec;
  std::vector<Contender> contenders;
  // In a candidate's process: `tuned`, which is timed beside it and has no row in the report.
  std::optional<Contender> anchor;
  py::object support = py::none();  // A candidate's, to which described inputs are fitted.
  double budget = 0;                // A workload's share of the job's.
  std::string unprepared;           // Why nobody could be entered for it.
};

// The same contenders, on another of the record's cases.
inline Task with_case(Task task, const py::object& source, int world) {
  task.spec = read_case(task.spec.record, source, world);
  return task;
}

// What every part of a worker needs.
struct Worker {
  const Job& job;
  const Ranks& ranks;
  Device& device;
  py::module_ library = import("torch_assay");

  void send(const event::Event& event) const { ranks.channel().send(event); }
  void use_tuned_kernels(bool on) const { library.attr("enable_tuned_kernels")(on); }

  // Starts a step of the harness's own, or a contender's.
  void begin(const Task& task) const { ranks.begin({task.name}); }
  void begin(const Task& task, const Contender& contender) const {
    use_tuned_kernels(contender.row.contender != "aten");
    ranks.begin({task.name, contender.row.id()});
  }
};

}  // namespace assay::bench
