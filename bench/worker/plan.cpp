#include "bench/worker/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "bench/worker/verify/inputs.h"

namespace assay::bench {
namespace {

using namespace pybind11::literals;

class Planner {
 public:
  explicit Planner(const Worker& worker) : worker_(worker) {
    if (!options_.originals.empty()) {
      originals_ = import("assay_reference.originals").attr("Originals")(options_.originals);
    }
    for (const Candidate& candidate : candidates_) {
      if (!job_.is_baseline) selection_.attr("require_selected")(candidate.utility, records_);
    }
  }

  Plan plan() const {
    Plan plan;
    if (job_.candidate &&
        import("assay_worker.other_checkout").attr("lacks")(job_.candidate->target).cast<bool>())
      return plan;
    plan.retired = selection_.attr("retired")(records_).cast<std::vector<std::string>>();
    for (const py::handle record : records_) {
      plan.families[text_of(record.attr("utility"))] = text_of(record.attr("family"));
    }
    // A utility has one budget, for its workloads here and those on ranks.
    std::map<std::string, int> workloads;
    for (const py::handle pair : selection_.attr("cases")(
             records_, options_.cases, options_.size, sized_for(), options_.model,
             "shapes"_a = options_.shapes, "dtypes"_a = options_.dtypes,
             "inputs"_a = options_.inputs, "replay"_a = options_.replay)) {
      Task task{.spec = read_case(pair[py::int_(0)], pair[py::int_(1)], options_.ranks)};
      const Case& spec = task.spec;
      task.name = spec.utility + "/" + spec.key;
      if ((job_.records() && !spec.has_golden) || (job_.is_baseline && !spec.is_workload)) continue;
      if (job_.candidate && spec.utility != job_.candidate->utility) continue;
      // Building a saved input once shows whether it fits its case.
      if (!options_.replay.empty()) static_cast<void>(Inputs(worker_, task, 0));
      workloads[spec.utility] += spec.is_workload && spec.fits_world;
      if ((job_.grouped && !spec.is_grouped) || !is_wanted(row(task, "").work() + "/")) continue;
      enter(task);
      std::erase_if(task.contenders, [&](const Contender& contender) {
        return (job_.is_baseline && !contender.row.is_judged()) ||
               (!job_.only.empty() && !job_.only.contains(contender.row.id()));
      });
      (spec.is_grouped == job_.grouped ? plan.tasks : plan.grouped).push_back(std::move(task));
    }
    if (job_.candidate && !job_.is_baseline && plan.tasks.empty() && plan.grouped.empty()) {
      throw InputError(fmt::format("{} is for {}, and no case of that is selected",
                                   job_.candidate->name, job_.candidate->utility));
    }
    // What a candidate does with an invalid argument may spoil its process.
    if (job_.candidate) {
      std::ranges::stable_partition(plan.tasks, [](const Task& task) { return !task.spec.excuse; });
    }
    for (Task& task : plan.tasks) {
      task.budget = options_.budget / std::max(1, workloads[task.spec.utility]);
    }
    plan.dropped = dropped();
    return plan;
  }

 private:
  // Only a real GPU is quick enough for a GPU's sizes.
  const char* sized_for() const { return device_.torch().is_cuda() ? "cuda" : "cpu"; }

  bool is_wanted(const std::string& start_of_id) const {
    const auto next = job_.only.lower_bound(start_of_id);
    return job_.only.empty() || (next != job_.only.end() && next->starts_with(start_of_id));
  }

  Row row(const Task& task, const std::string& contender) const {
    const Case& spec = task.spec;
    Row row{spec.utility, spec.name, spec.dtype, contender, device_.type()};
    if (!spec.is_grouped) return row;
    row.ranks = options_.ranks;
    row.backend = device_.backend();
    row.shared_gpu = device_.is_shared();
    row.mesh = spec.mesh;
    return row;
  }

  // The workloads that only the other build's own catalog has.
  std::vector<Row> dropped() const {
    std::vector<Row> rows;
    const bool is_custom =
        !options_.shapes.empty() || !options_.dtypes.empty() || !options_.inputs.empty();
    if (job_.library.empty() || job_.step != Step::kRun || job_.grouped || job_.candidate ||
        is_custom)
      return rows;
    const py::object theirs = import("assay_worker.other_build")
                                  .attr("workloads")(job_.library, options_.size, sized_for());
    for (const py::handle pair : selection_.attr("dropped")(theirs, options_.names, options_.cases,
                                                            options_.size, sized_for())) {
      const Task task{.spec = read_case(pair[py::int_(0)], pair[py::int_(1)], options_.ranks)};
      if (obstacle(task).empty()) rows.push_back(row(task, "tuned"));
    }
    return rows;
  }

  // Why nobody can run the case here, or nothing.
  std::string obstacle(const Task& task) const {
    const Case& spec = task.spec;
    if (!spec.devices.have(device_.kind())) return "the case does not apply to " + device_.type();
    if (!spec.fits_world) return fmt::format("the case does not fit {} rank(s)", options_.ranks);
    const py::object lack = spec.needs ? spec.needs() : py::none();
    return lack.is_none() ? "" : text_of(lack);
  }

  void enter(Task& task) const {
    const std::string first = job_.candidate ? job_.candidate->name : "tuned";
    std::string blocked;
    try {
      blocked = obstacle(task);
      if (!job_.candidate) return add_contenders(task, blocked);
      // Its function comes later: the plan must be known before anything of the user's can crash.
      task.contenders.push_back({row(task, first), py::none(), blocked});
      task.anchor = {row(task, "tuned"), task.spec.bind(worker_.library)};
    } catch (const py::error_already_set& error) {
      if (is_input_error(error) || job_.records()) throw;
      task.unprepared = "entering its contenders raised " + describe(error);
      task.contenders = {{row(task, first), py::none(), blocked}};
    }
  }

  void add_contenders(Task& task, const std::string& blocked) const {
    const Case& spec = task.spec;
    const auto add = [&](const std::string& name, const py::object& function,
                         const std::string& skip = "") {
      task.contenders.push_back({row(task, name), function, blocked.empty() ? skip : blocked});
    };
    const bool has_original = originals_ || spec.reference;
    if (job_.records() && !has_original) {
      throw InputError("record needs the originals: pass --originals DIR or set ASSAY_ORIGINALS");
    }
    if (job_.records()) return add("original", spec.bind(originals_, true));

    const py::object ours = spec.bind(worker_.library);
    const bool unbuilt = spec.has_kernels && device_.torch().is_cuda() &&
                         !worker_.library.attr("built_with_cuda")().cast<bool>();
    add("tuned", ours, unbuilt ? "this build has no CUDA kernels" : "");
    if (spec.has_kernels) add("aten", ours);

    if (has_original && spec.has_original && !spec.is_fatal_on(device_.kind())) {
      add("original", spec.bind(originals_, true));
      if (spec.is_workload && (options_.compiled || (options_.peers && spec.has_kernels))) {
        const py::object compiled = import("assay_worker.compiled");
        const py::object unchunked =
            compiled.attr("Unchunked")(originals_ ? originals_ : py::none());
        add("compiled", compiled.attr("compile_each_shape")(spec.bind(unchunked, true)));
      }
    }
    for (const auto& [name, peer] : spec.peers) {
      add("peer:" + text_of(name), py::reinterpret_borrow<py::object>(peer));
    }
    if (spec.is_workload && options_.peers) {
      const py::object peers = import("assay_records.peers")
                                   .attr("contenders")(spec.utility, spec.source, device_.type());
      for (const py::handle peer : peers) {
        const auto [name, function, skip] =
            peer.cast<std::tuple<std::string, py::object, std::string>>();
        add("peer:" + name, function, skip);
      }
    }
    for (const Candidate& candidate : candidates_) {
      if (!job_.external || !spec.is_grouped || candidate.utility != spec.utility) continue;
      add(candidate.name, py::none(),
          "a candidate needs ranks of its own: use --ranks, not your own torchrun");
    }

    // Nobody chose the CPU, so the report must say what a GPU would have checked.
    if (options_.device == "auto" && device_.is_cpu() && spec.devices.cuda &&
        (spec.has_kernels || spec.is_grouped)) {
      Row unchecked = row(task, "tuned");
      unchecked.device = "cuda";
      if (unchecked.backend) unchecked.backend = "nccl";
      task.contenders.push_back({unchecked, ours, "there is no GPU"});
    }
  }

  const Worker& worker_;
  const Job& job_ = worker_.job;
  const Options& options_ = job_.options;
  const Device& device_ = worker_.device;
  const py::module_ selection_ = import("assay_worker.selection");
  const py::object records_ = selection_.attr("records")(options_.names);
  py::object originals_;
  const std::vector<Candidate> candidates_ = candidates_of(options_.candidates);
};

}  // namespace

Plan make_plan(const Worker& worker) { return Planner(worker).plan(); }

}  // namespace assay::bench
