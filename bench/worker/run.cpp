#include "bench/worker/run.h"

#include <algorithm>

#include "bench/worker/candidate.h"
#include "bench/worker/measure/affinity.h"
#include "bench/worker/measure/measure.h"
#include "bench/worker/measure/timer.h"
#include "bench/worker/verify/series.h"
#include "bench/worker/verify/verifier.h"

namespace assay::bench {
namespace {

using Entries = std::vector<std::pair<const Task*, const Contender*>>;

void release_inputs() { import("assay_worker.garbage").attr("release_inputs")(); }

// Returns this rank's worst check, and adds the rows that it timed to `measured`.
Check run_task(const Worker& worker, const Task& task, Goldens& goldens, bool timed,
               Entries& measured) {
  Check worst{.status = Status::kPass};
  const auto report = [&](const event::Checked& result) {
    if (result.check.is_worse_than(worst)) worst = result.check;
    worker.send(result);
  };
  std::vector<const Contender*> entered, verified;
  for (const Contender& contender : task.contenders) {
    if (worker.job.so_far.faults.contains(contender.row.id())) continue;
    if (contender.skip.empty()) {
      entered.push_back(&contender);
    } else {
      report({{contender.row, Status::kSkipped, contender.skip}});
    }
  }
  if (entered.empty()) return worst;
  if (task.spec.parts && task.unprepared.empty()) {
    std::ranges::for_each(check_series(worker, task, entered), report);
    return worst;
  }

  if (task.spec.is_workload) release_inputs();
  const Verifier verifier(worker, task, goldens.find(task));
  for (const Contender* contender : entered) {
    const Verdict verdict = verifier.check(*contender);
    report(verdict.result);
    if (!worker.ranks.any(!verdict.may_be_timed)) verified.push_back(contender);
  }
  if (!timed || !task.spec.is_workload || verified.empty()) return worst;

  const Contender* anchor = task.anchor ? &*task.anchor : nullptr;
  if (anchor != nullptr) {
    verified.insert(verified.begin(), anchor);
    worker.send(event::RightSoFar());
  }
  const auto inspect = [&](const Contender& contender, const Judged& result) {
    if (&contender == anchor) return;
    if (const auto failure = verifier.recheck(contender, result)) report({*failure});
  };
  std::vector<double> anchor_seconds;
  for (auto& [contender, measurement] : measure(worker, task, verified, inspect)) {
    if (contender == anchor) {
      anchor_seconds = measurement.seconds;
      continue;
    }
    measurement.anchor_seconds = anchor_seconds;
    worker.send(event::Measured{measurement});
    if (contender->row.is_judged()) measured.emplace_back(&task, contender);
  }
  for (const Contender* contender : verified) {
    if (const auto failure = verifier.check_after_timing(*contender)) report({*failure});
  }
  return worst;
}

}  // namespace

void run(const Worker& worker, std::vector<Task>& tasks, Goldens& goldens) {
  const Job& job = worker.job;
  Guest guest(worker);
  Entries measured;
  for (Task& task : tasks) {
    if (job.so_far.finished.contains(task.name)) continue;
    const ThreadsApart apart(worker.device);  // Anew, as a task may replace the threads.
    if (job.step != Step::kShrink) {
      guest.admit(task);
      guest.finish(
          run_task(worker, task, goldens, job.step == Step::kRun && !guest.is_wrong(), measured));
    } else if (task.spec.key == job.options.cases.at(0)) {
      guest.shrink(task, goldens);
    }
    worker.send(event::Done{task.name});
  }
  if (worker.device.is_cpu()) return;
  // Last of all, since a profiler slows every later launch.
  for (const auto& [task, contender] : measured) {
    worker.begin(*task);
    worker.send(
        event::Counted{contender->row.id(), Timer(worker, *task).count_on_device(*contender)});
  }
}

void take_turns(const Worker& worker, std::vector<Task>& tasks) {
  std::map<std::string, std::pair<Task*, const Contender*>> rows;
  for (Task& task : tasks) {
    for (const Contender& contender : task.contenders)
      rows[contender.row.id()] = {&task, &contender};
  }
  Guest guest(worker);
  std::optional<ThreadsApart> apart;
  std::optional<Timer> timer;
  for (const Contender* last = nullptr;;) {
    const std::string id = worker.ranks.channel().receive();
    if (!rows.contains(id)) throw InputError("its catalog no longer has " + id);
    const auto [task, contender] = rows[id];
    const bool is_first = std::exchange(last, contender) != contender;
    if (!timer || &timer->task() != task) {
      timer.reset();
      apart.reset();
      worker.device.release_cached_memory();  // The other side needs it.
      guest.admit(*task);
      worker.begin(*task);
      release_inputs();
      apart.emplace(worker.device);
      timer.emplace(worker, *task);
    }
    worker.begin(*task, *contender);
    const double seconds = is_first ? timer->warm_up(*contender) : timer->call(*contender);
    timer->take_result();
    worker.send(event::Timed{seconds});
  }
}

}  // namespace assay::bench
