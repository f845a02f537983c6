#pragma once

#include <optional>
#include <string>
#include <vector>

#include "assay/operator/choice.h"
#include "bench/measure/device.h"
#include "bench/report/report.h"
#include "bench/worker/ranks.h"

namespace assay::bench {

struct Contender {
  Row row;
  py::object function;
  std::string skip;  // Why it does not run on this task, if it does not.
};

// One case of the catalog, and who runs it. bench/assay_catalog/record.py defines the two objects.
struct Task {
  std::string name;
  py::object record;
  py::object spec;
  std::vector<Contender> contenders;
  // In a candidate's process: `tuned`, which is timed beside it and has no row in the report.
  std::optional<Contender> anchor;
  double budget = 0;       // A workload's share of the job's.
  std::string unprepared;  // Why nobody could be entered for it.

  bool is_workload() const { return py::hasattr(spec, "reads"); }
  // Whether the case declares that the original is wrong on this kind of device.
  bool diverges_on(const std::string& device) const {
    const py::object divergence = spec.attr("divergence");
    return !divergence.is_none() && divergence.attr("devices").contains(device);
  }
  bool original_is_fatal_on(const std::string& device) const {
    return diverges_on(device) && spec.attr("divergence").attr("fatal").cast<bool>();
  }
};

// What every part of a worker needs.
struct Worker {
  const Job& job;
  const Ranks& ranks;
  Device& device;

  // Starts a step of the harness's own, or a contender's.
  void begin(const Task& task) const { ranks.begin(task.name, "", job.timeout); }
  void begin(const Task& task, const Contender& contender) const {
    enable_tuned_kernels(contender.row.contender != "aten");
    ranks.begin(task.name, contender.row.id(), job.timeout);
  }
};

}  // namespace assay::bench
