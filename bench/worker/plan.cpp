#include "bench/worker/plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace assay::bench {
namespace {

struct Candidate {
  std::string utility, name;
  py::object function;
};

py::object bind(const py::object& record, const py::object& utilities, bool original) {
  for (const char* field : {original ? "bind_original" : "bind", "bind"}) {
    if (!record.attr(field).is_none()) return record.attr(field)(utilities);
  }
  return utilities.attr(record.attr("utility"));
}

class Planner {
 public:
  explicit Planner(const Worker& worker)
      : job_(worker.job),
        device_(worker.device),
        selection_(import("assay_catalog.selection")),
        records_(selection_.attr("records")(job_.names)) {
    if (!job_.originals.empty()) {
      originals_ = import("assay_reference.originals").attr("Originals")(job_.originals);
    }
    for (const std::string& option : job_.candidates) {
      const py::tuple found = selection_.attr("candidate")(option, records_);
      Candidate candidate{text_of(found[0]), text_of(found[1]), found[2]};
      if (std::any_of(candidates_.begin(), candidates_.end(), [&](const Candidate& other) {
            return other.utility == candidate.utility && other.name == candidate.name;
          })) {
        throw InputError(fmt::format("two candidates would be named {}", candidate.name));
      }
      candidates_.push_back(std::move(candidate));
    }
  }

  Plan plan() const {
    Plan plan;
    for (const py::handle pair :
         selection_.attr("cases")(records_, job_.cases, job_.size, device_.type(), job_.model)) {
      Task task{.record = pair[py::int_(0)], .spec = pair[py::int_(1)]};
      task.name = row(task, "").utility + "/" + text_of(task.spec.attr("key"));
      if (job_.command == "record" && !task.spec.attr("has_golden").cast<bool>()) continue;
      if (is_grouped(task) == job_.grouped) {
        add_contenders(task);
        plan.tasks.push_back(std::move(task));
      } else if (is_grouped(task)) {
        plan.grouped.push_back(std::move(task));
      }
    }
    for (const Candidate& candidate : candidates_) {
      if (job_.grouped || has_work(plan, candidate)) continue;
      throw InputError(fmt::format("{} can run none of the selected cases of {}", candidate.name,
                                   candidate.utility));
    }
    return plan;
  }

 private:
  static bool has_work(const Plan& plan, const Candidate& candidate) {
    for (const Task& task : plan.tasks) {
      for (const auto& [row, function, skip] : task.contenders) {
        if (row.utility == candidate.utility && row.contender == candidate.name && skip.empty()) {
          return true;
        }
      }
    }
    return std::any_of(plan.grouped.begin(), plan.grouped.end(), [&](const Task& task) {
      return task.name.starts_with(candidate.utility + "/");
    });
  }

  static bool is_grouped(const Task& task) { return !task.spec.attr("worlds").is_none(); }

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
    if (!task.spec.attr("devices").contains(device_.type())) {
      return "the case does not apply to " + device_.type();
    }
    if (!fits_world(task)) return fmt::format("the case does not fit {} rank(s)", job_.ranks);
    const py::object needs = task.spec.attr("needs");
    const py::object lack = needs.is_none() ? needs : needs();
    return lack.is_none() ? "" : text_of(lack);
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
    const bool unbuilt = kernels && device_.is_cuda() && !built_with_cuda();
    add("tuned", ours, unbuilt ? "this build has no CUDA kernels" : "");
    if (kernels) add("aten", ours);

    const py::object additions = task.spec.attr("additions");
    const bool workload = py::hasattr(task.spec, "peers");
    if (originals_ && py::len(additions) == 0 && !task.original_is_fatal_on(device_.type())) {
      const py::object original = bind(task.record, originals_, true);
      add("original", original);
      if (workload && job_.compiled) add("compiled", import("torch").attr("compile")(original));
    }
    if (workload) {
      for (const auto& [name, peer] : py::dict(task.spec.attr("peers"))) {
        add("peer:" + text_of(name), py::reinterpret_borrow<py::object>(peer));
      }
    }
    for (const Candidate& candidate : candidates_) {
      if (candidate.utility != text_of(task.record.attr("utility"))) continue;
      const auto lacks =
          selection_.attr("lacks")(candidate.function, additions).cast<std::vector<std::string>>();
      add(candidate.name, candidate.function,
          lacks.empty() ? "" : fmt::format("the candidate lacks {}=", fmt::join(lacks, "=, ")));
    }

    // Nobody chose the CPU, so the report must say what a GPU would have checked.
    if (job_.device == "auto" && !device_.is_cuda() && task.spec.attr("devices").contains("cuda") &&
        (kernels || is_grouped(task))) {
      Row unchecked = row(task, "tuned");
      unchecked.device = "cuda";
      if (unchecked.backend) unchecked.backend = "nccl";
      task.contenders.push_back({unchecked, ours, "there is no GPU"});
    }
  }

  const Job& job_;
  const Device& device_;
  py::module_ selection_;
  py::object records_, originals_;
  std::vector<Candidate> candidates_;
};

}  // namespace

Plan make_plan(const Worker& worker) { return Planner(worker).plan(); }

}  // namespace assay::bench
