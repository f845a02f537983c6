#include "bench/worker/candidate.h"

#include <fstream>

#include "bench/report/failures.h"
#include "bench/supervise/candidate.h"
#include "bench/supervise/process.h"
#include "bench/verify/verifier.h"

namespace assay::bench {
namespace {

// The case's own input and its rebuilt copy are tried however long they take.
constexpr std::size_t kUntimedTrials = 2;

// How the candidate fails on `spec`, or nothing. An input that `tuned` fails too is not a fair one.
std::string try_case(const Worker& worker, Task task, const py::object& spec, Goldens& goldens) {
  const bool unchanged = spec.is(task.spec);
  task.spec = spec;
  const Verifier verifier(worker, task, unchanged ? goldens.find(task) : nullptr);
  if (!unchanged && task.anchor &&
      verifier.check(*task.anchor).result.check.status == Status::kFail)
    return "";
  const Check check = verifier.check(task.contenders.front()).result.check;
  return check.status == Status::kFail ? check.reason : "";
}

}  // namespace

void Guest::load(const Task& task) {
  const Job& job = worker_.job;
  const std::string target = candidates_of(job).at(job.candidate.value_or(0)).target;
  const py::module_ loader = import("assay_catalog.candidates.load");
  Channel& channel = worker_.ranks.channel();
  // If the machine runs out of memory between two looks at the cap, this process goes first.
  std::ofstream("/proc/self/oom_score_adj") << 1000;

  worker_.begin(task);  // A compiler gets longer than a call does.
  channel.send("loading");
  const py::object libraries = loader.attr("build")(target, job.imports, worker_.device.type());
  worker_.ranks.barrier();
  worker_.begin(task, task.contenders.front());
  loaded_ = loader.attr("load")(task.record, target, job.imports, libraries);
  worker_.ranks.barrier();
  channel.send("loaded");
}

std::string Guest::obstacle(const Task& task) const {
  worker_.begin(task);
  const py::cpp_function build([&] { return py::object(Inputs(worker_, task, 0).call()); });
  const py::object mine = loaded_.attr("obstacle")(task.spec, worker_.device.type(), build);
  for (const py::handle reason : worker_.ranks.gather(mine)) {
    if (py::len(reason) > 0) return text_of(reason);
  }
  return "";
}

void Guest::admit(Task& task) {
  const Job& job = worker_.job;
  Contender& candidate = task.contenders.front();
  if (candidate.skip.empty()) candidate.skip = job.given_up;
  if (candidate.skip.empty() && job.max_failures > 0 && failures_ >= job.max_failures) {
    candidate.skip = kFailedEnough;
  }
  if (!candidate.skip.empty()) return;
  if (!loaded_) load(task);
  candidate.function = loaded_.attr("entered");
  candidate.skip = obstacle(task);
}

void Guest::finish(bool failed_here) {
  if (worker_.ranks.any(failed_here)) ++failures_;
}

void Guest::shrink(Task& task, Goldens& goldens) {
  admit(task);
  const Job& job = worker_.job;
  Channel& channel = worker_.ranks.channel();
  std::optional<double> deadline;
  std::size_t trials = 0;
  const py::cpp_function kind_of([&](const py::object& spec) -> py::object {
    std::string reason;
    if (trials < job.trials.size()) {
      reason = job.trials[trials];
    } else {
      if (trials >= kUntimedTrials) {
        deadline = deadline.value_or(now() + job.shrink_seconds);
        if (now() >= *deadline) return py::none();
      }
      reason = try_case(worker_, task, spec, goldens);
      channel.send("trial", {{"reason", reason}});
    }
    ++trials;
    return py::bytes(failure_kind(reason));
  });
  const py::cpp_function build([&](int variant) {
    worker_.begin(task);
    return py::object(Inputs(worker_, task, variant).call());
  });
  const py::object found =
      import("assay_catalog.candidates.shrink")
          .attr("shrink")(task.record, task.spec, build, kind_of, job.scratch + "/" + kShrunkFile);
  channel.send("shrunk", {{"note", text_of(found.attr("note"))},
                          {"saved", found.attr("saved").cast<bool>()},
                          {"alone", found.attr("alone").cast<bool>()}});
}

}  // namespace assay::bench
