#include "bench/worker/verify/recording.h"

#include <algorithm>
#include <span>

#include "bench/worker/verify/inputs.h"

namespace assay::bench {
namespace {

// An original that is declared to hang gets this long to prove it.
constexpr double kFatalSeconds = 5;

Golden run_original(const Worker& worker, const Task& task) {
  const Contender& original = task.contenders.front();
  worker.begin(task);
  const Inputs inputs(worker, task, 0);
  Golden golden{inputs.digest()};
  // An earlier launch was lost to this case, and that is its outcome.
  if (const auto fault = worker.job.so_far.faults.find(original.row.id());
      fault != worker.job.so_far.faults.end()) {
    golden.result = observe_fatal(fault->second);
    return golden;
  }
  worker.ranks.barrier();
  worker.ranks.begin({task.name, original.row.id(),
                      task.spec.is_fatal_on("cpu") ? std::optional(kFatalSeconds) : std::nullopt});
  golden.result = sample(run_poisoned(worker, task, original, inputs).observation);
  return golden;
}

std::string problem(const Worker& worker, const Task& task, const Golden& fresh,
                    Goldens& committed) {
  if (worker.job.so_far.faults.contains(task.contenders.front().row.id()) &&
      !task.spec.is_fatal_on("cpu")) {
    return "the original " + fresh.result.front().form + ", and no fatal divergence is declared";
  }
  if (worker.job.step == Step::kRecord) return "";
  const Golden& golden = *committed.find(task);
  if (golden.inputs != fresh.inputs) return "the golden was recorded from other inputs";
  Observation expected = golden.result;
  if (task.spec.tolerance.plain > 0) {
    expected =
        with_terms(expected, sample(observe(Inputs(worker, task, 0).apply(task.spec.exact))));
  }
  return compare(fresh.result, expected, task.spec.tolerance).problem.text;
}

void record_file(const Worker& worker, std::span<const Task> tasks, Goldens& committed) {
  const Task& first = tasks.front();
  GoldenFile file;
  for (const Task& task : tasks) {
    const Contender& original = task.contenders.front();
    Check check{original.row, Status::kSkipped, original.skip};
    if (original.skip.empty()) {
      const Golden& fresh = file[original.row.case_key()] = run_original(worker, task);
      check.reason = problem(worker, task, fresh, committed);
      check.status = check.reason.empty() ? Status::kPass : Status::kFail;
    }
    if (worker.job.step == Step::kCheckGoldens && &task == &tasks.back() &&
        check.status == Status::kPass) {
      if (const auto& held = committed.file(first); held && held->size() != tasks.size())
        check = {original.row, Status::kFail, "its file holds goldens of cases that are gone"};
    }
    worker.send(event::Checked{check});
  }
  if (worker.job.step == Step::kCheckGoldens) return;
  worker.begin(first);
  write_goldens(std::filesystem::path(worker.job.scratch) / "golden" / first.name,
                first.spec.record, file, worker.ranks);
}

}  // namespace

void group_by_utility(const Job& job, std::vector<Task>& tasks) {
  std::erase_if(tasks, [&](const Task& task) { return job.grouped && !task.spec.fits_world; });
  for (Task& task : tasks) task.name = golden_stem(task, job);
}

void record(const Worker& worker, const std::vector<Task>& tasks, Goldens& committed) {
  for (auto begin = tasks.begin(), end = begin; begin != tasks.end(); begin = end) {
    end = std::find_if(begin, tasks.end(), [&](auto& task) { return task.name != begin->name; });
    if (worker.job.so_far.finished.contains(begin->name)) continue;
    record_file(worker, {begin, end}, committed);
    worker.send(event::Done{begin->name});
  }
}

}  // namespace assay::bench
