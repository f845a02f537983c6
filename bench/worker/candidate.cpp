#include "bench/worker/candidate.h"

#include <fstream>

#include "bench/protocol/clock.h"
#include "bench/worker/verify/verifier.h"

namespace assay::bench {
namespace {

// The case's own input and its rebuilt copy are tried however long they take.
constexpr std::size_t kUntimedTrials = 2;

// The signature of how the candidate fails on `spec`. An input that `tuned` fails too is not a fair
// one.
std::string try_case(const Worker& worker, const Task& whole, const py::object& spec,
                     Goldens& goldens) {
  const bool unchanged = spec.is(whole.spec.source);
  const Task task = with_case(whole, spec, 1);
  const Verifier verifier(worker, task, unchanged ? goldens.find(task) : nullptr);
  if (!unchanged && task.anchor &&
      verifier.check(*task.anchor).result.check.status == Status::kFail)
    return "";
  return verifier.check(task.contenders.front()).result.check.problem().signature();
}

}  // namespace

void Guest::load(const Task& task, const std::string& target) {
  const std::vector<std::string>& imports = worker_.job.options.imports;
  const py::module_ loader = import("assay_worker.candidates.load");
  // If the machine runs out of memory between two looks at the cap, this process goes first.
  std::ofstream("/proc/self/oom_score_adj") << 1000;

  worker_.begin(task);  // A compiler gets longer than a call does.
  worker_.send(event::Loading());
  const py::object libraries = loader.attr("build")(target, imports, worker_.device.type());
  worker_.ranks.barrier();
  worker_.begin(task, task.contenders.front());
  loaded_ = loader.attr("load")(task.spec.record, target, imports, libraries);
  worker_.ranks.barrier();
  const Json digest{{task.contenders.front().row.contender, text_of(loaded_.attr("digest"))}};
  worker_.send(event::Loading{true, {{"candidate_hashes", digest}}});
}

std::string Guest::obstacle(const Task& task) const {
  worker_.begin(task);
  const py::cpp_function build([&] { return py::object(Inputs(worker_, task, 0).call()); });
  const py::object mine = loaded_.attr("obstacle")(task.spec.source, worker_.device.type(), build);
  for (const py::handle reason : worker_.ranks.gather(mine)) {
    if (py::len(reason) > 0) return text_of(reason);
  }
  return "";
}

void Guest::admit(Task& task) {
  const Job& job = worker_.job;
  if (!job.candidate) return;
  Contender& candidate = task.contenders.front();
  if (candidate.skip.empty()) candidate.skip = job.so_far.given_up;
  if (candidate.skip.empty() && job.options.max_failures > 0 &&
      failures_ >= job.options.max_failures) {
    candidate.skip = "the candidate had reached --max-failures";
  }
  if (!candidate.skip.empty()) return;
  if (!loaded_) load(task, job.candidate->target);
  candidate.function = loaded_.attr("entered");
  task.support = loaded_.attr("support");
  candidate.skip = obstacle(task);
}

void Guest::finish(const Check& worst) {
  if (!worker_.job.candidate) return;
  failures_ += worker_.ranks.any(worst.status == Status::kFail) ? 1 : 0;
  is_wrong_ |= worker_.ranks.any(worst.is_wrong());
}

void Guest::shrink(Task& task, Goldens& goldens) {
  admit(task);
  const Job& job = worker_.job;
  std::optional<double> deadline;
  std::size_t trials = 0;
  const py::cpp_function kind_of([&](const py::object& spec) -> py::object {
    std::string signature;
    if (trials < job.so_far.trials.size()) {
      signature = job.so_far.trials[trials];
    } else {
      if (trials >= kUntimedTrials) {
        deadline = deadline.value_or(now() + job.so_far.shrink_seconds);
        if (now() >= *deadline) return py::none();
      }
      signature = try_case(worker_, task, spec, goldens);
      worker_.send(event::Tried{signature});
    }
    ++trials;
    return py::bytes(signature);
  });
  const py::cpp_function build([&](const py::object& spec, int variant) {
    worker_.begin(task);
    return py::object(Inputs(worker_, with_case(task, spec, 1), variant).call());
  });
  const py::object found =
      import("assay_worker.candidates.shrink")
          .attr("shrink")(task.spec.record, task.spec.source, job.so_far.choices, build, kind_of,
                          job.scratch + "/" + kShrunkFile);
  worker_.send(event::Shrunk{text_of(found.attr("note")), found.attr("saved").cast<bool>(),
                             found.attr("alone").cast<bool>()});
}

}  // namespace assay::bench
