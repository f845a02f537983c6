#include "bench/worker/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "bench/supervise/candidate.h"
#include "bench/verify/inputs.h"

namespace assay::bench {
namespace {

using namespace pybind11::literals;

py::object bind(const py::object& record, const py::object& utilities, bool original) {
  for (const char* field : {original ? "bind_original" : "bind", "bind"}) {
    if (!record.attr(field).is_none()) return record.attr(field)(utilities);
  }
  return utilities.attr(record.attr("utility"));
}

class Planner {
 public:
  explicit Planner(const Worker& worker)
      : worker_(worker),
        job_(worker.job),
        device_(worker.device),
        selection_(import("assay_catalog.selection")),
        records_(selection_.attr("records")(job_.names)) {
    if (!job_.originals.empty()) {
      originals_ = import("assay_reference.originals").attr("Originals")(job_.originals);
    }
    for (const Candidate& candidate : candidates_) {
      selection_.attr("require_selected")(candidate.utility, records_);
    }
  }

  Plan plan() const {
    Plan plan;
    const Candidate* guest = job_.candidate ? &candidates_.at(*job_.candidate) : nullptr;
    // A utility has one budget, for its workloads here and those on ranks.
    std::map<PyObject*, int> workloads;
    for (const py::handle pair : cases()) {
      Task task{.record = pair[py::int_(0)], .spec = pair[py::int_(1)]};
      task.name = row(task, "").utility + "/" + text_of(task.spec.attr("key"));
      if (job_.command == "record" && !task.spec.attr("has_golden").cast<bool>()) continue;
      if (guest != nullptr && row(task, "").utility != guest->utility) continue;
      // Building a saved input once shows whether it fits its case.
      if (!job_.replay.empty()) static_cast<void>(Inputs(worker_, task, 0));
      workloads[task.record.ptr()] += task.is_workload() && fits_world(task);
      if (!job_.again.empty() && !job_.again.contains(row(task, "").work())) continue;
      if (job_.grouped && !is_grouped(task)) continue;
      enter(task, guest);
      std::erase_if(task.contenders, [&](auto& contender) { return is_left_out(contender.row); });
      (is_grouped(task) == job_.grouped ? plan.tasks : plan.grouped).push_back(std::move(task));
    }
    if (guest != nullptr && plan.tasks.empty() && plan.grouped.empty()) {
      throw InputError(fmt::format("{} is for {}, and no case of that is selected", guest->name,
                                   guest->utility));
    }
    for (Task& task : plan.tasks) {
      task.budget = job_.budget / std::max(1, workloads[task.record.ptr()]);
    }
    return plan;
  }

 private:
  py::list cases() const {
    // Only a real GPU is quick enough for a GPU's sizes.
    const char* sized_for = device_.torch().is_cuda() ? "cuda" : "cpu";
    return selection_.attr("cases")(records_, job_.cases, job_.size, sized_for, job_.model,
                                    "shapes"_a = job_.shapes, "dtypes"_a = job_.dtypes,
                                    "inputs"_a = job_.inputs, "replay"_a = job_.replay);
  }

  static bool is_grouped(const Task& task) { return !task.spec.attr("worlds").is_none(); }

  bool is_left_out(const Row& row) const {
    const auto work = job_.again.find(row.work());
    return !job_.again.empty() &&
           (work == job_.again.end() || !work->second.contains(row.contender));
  }

  bool fits_world(const Task& task) const {
    return !is_grouped(task) || task.spec.attr("worlds").contains(job_.ranks);
  }

  Row row(const Task& task, const std::string& contender) const {
    Row row{.utility = text_of(task.record.attr("utility")),
            .case_name = text_of(task.spec.attr("name")),
            .contender = contender,
            .device = device_.type()};
    if (const py::object dtype = task.spec.attr("dtype"); !dtype.is_none()) {
      row.dtype = text_of(import("assay_catalog.record").attr("dtype_name")(dtype));
    }
    if (is_grouped(task)) {
      row.ranks = job_.ranks;
      row.backend = device_.backend();
      row.shared_gpu = device_.is_shared();
      const py::object mesh = task.spec.attr("mesh");
      row.mesh = mesh.is_none() || !fits_world(task) ? fmt::format("world={}", job_.ranks)
                                                     : text_of(mesh(job_.ranks));
    }
    return row;
  }

  // Why nobody can run the case here, or nothing.
  std::string obstacle(const Task& task) const {
    if (!task.spec.attr("devices").contains(device_.kind())) {
      return "the case does not apply to " + device_.type();
    }
    if (!fits_world(task)) return fmt::format("the case does not fit {} rank(s)", job_.ranks);
    const py::object needs = task.spec.attr("needs");
    const py::object lack = needs.is_none() ? needs : needs();
    return lack.is_none() ? "" : text_of(lack);
  }

  void enter(Task& task, const Candidate* guest) const {
    try {
      guest != nullptr ? add_candidate(task, *guest) : add_contenders(task);
    } catch (const py::error_already_set& error) {
      if (is_input_error(error) || job_.command == "record") throw;
      task.unprepared = "entering its contenders raised " + describe(error);
      task.contenders = {{row(task, guest != nullptr ? guest->name : "tuned"), py::none()}};
    }
  }

  // Its function comes later: the plan must be known before anything of the user's can crash.
  void add_candidate(Task& task, const Candidate& candidate) const {
    task.contenders.push_back({row(task, candidate.name), py::none(), obstacle(task)});
    task.anchor = {row(task, "tuned"), bind(task.record, import("torch_assay"), false)};
  }

  void add_contenders(Task& task) const {
    const std::string blocked = obstacle(task);
    const auto add = [&](const std::string& name, const py::object& function,
                         const std::string& skip = "") {
      task.contenders.push_back({row(task, name), function, blocked.empty() ? skip : blocked});
    };
    if (job_.command == "record") return add("original", bind(task.record, originals_, true));

    const bool kernels = task.record.attr("kernels").cast<bool>();
    const py::object ours = bind(task.record, import("torch_assay"), false);
    const bool unbuilt = kernels && device_.torch().is_cuda() && !built_with_cuda();
    add("tuned", ours, unbuilt ? "this build has no CUDA kernels" : "");
    if (kernels) add("aten", ours);

    const py::object additions = task.spec.attr("additions");
    const bool workload = py::hasattr(task.spec, "peers");
    if (originals_ && py::len(additions) == 0 && !task.original_is_fatal_on(device_.kind())) {
      add("original", bind(task.record, originals_, true));
      if (workload && (job_.compiled || (job_.peers && kernels))) {
        const py::object compiled = import("assay_catalog.compiled");
        const py::object unchunked = compiled.attr("Unchunked")(originals_);
        add("compiled", compiled.attr("compile_each_shape")(bind(task.record, unchunked, true)));
      }
    }
    if (workload) {
      for (const auto& [name, peer] : py::dict(task.spec.attr("peers"))) {
        add("peer:" + text_of(name), py::reinterpret_borrow<py::object>(peer));
      }
    }
    if (workload && job_.peers) {
      const py::object peers =
          import("assay_catalog.peers")
              .attr("contenders")(row(task, "").utility, task.spec, device_.type());
      for (const py::handle peer : peers) {
        const auto [name, function, skip] =
            peer.cast<std::tuple<std::string, py::object, std::string>>();
        add("peer:" + name, function, skip);
      }
    }
    for (const Candidate& candidate : candidates_) {
      if (!job_.external || !is_grouped(task) || candidate.utility != row(task, "").utility)
        continue;
      add(candidate.name, py::none(),
          "a candidate needs ranks of its own: use --ranks, not your own torchrun");
    }

    // Nobody chose the CPU, so the report must say what a GPU would have checked.
    if (job_.device == "auto" && device_.is_cpu() && task.spec.attr("devices").contains("cuda") &&
        (kernels || is_grouped(task))) {
      Row unchecked = row(task, "tuned");
      unchecked.device = "cuda";
      if (unchecked.backend) unchecked.backend = "nccl";
      task.contenders.push_back({unchecked, ours, "there is no GPU"});
    }
  }

  const Worker& worker_;
  const Job& job_;
  const Device& device_;
  py::module_ selection_;
  py::object records_, originals_;
  const std::vector<Candidate> candidates_ = candidates_of(job_);
};

}  // namespace

Plan make_plan(const Worker& worker) { return Planner(worker).plan(); }

}  // namespace assay::bench
