#include "bench/worker/run.h"

#include "bench/measure/measure.h"
#include "bench/verify/verifier.h"
#include "bench/worker/candidate.h"

namespace assay::bench {
namespace {

// Returns whether a check failed on this rank.
bool run_task(const Worker& worker, const Task& task, Goldens& goldens, bool timed) {
  Channel& channel = worker.ranks.channel();
  bool failed = false;
  const auto report = [&](const RankCheck& result) {
    failed |= result.check.status == Status::kFail;
    channel.send("check", {{"check", result.check}, {"bits", result.bits}});
  };
  std::optional<Verifier> verifier;
  std::vector<const Contender*> verified;
  for (const Contender& contender : task.contenders) {
    if (worker.job.faults.contains(contender.row.id())) continue;
    if (!contender.skip.empty()) {
      report({{contender.row, Status::kSkipped, contender.skip}});
      continue;
    }
    if (!verifier) verifier.emplace(worker, task, goldens.find(task));
    const Verdict verdict = verifier->check(contender);
    report(verdict.result);
    if (!worker.ranks.any(!verdict.may_be_timed)) verified.push_back(&contender);
  }
  if (!timed || !task.is_workload() || !verifier || verified.empty()) return failed;

  const Contender* anchor = task.anchor ? &*task.anchor : nullptr;
  if (anchor != nullptr) {
    verified.insert(verified.begin(), anchor);
    channel.send("timing");
  }
  const auto inspect = [&](const Contender& contender, const Observation& result) {
    if (&contender == anchor) return;
    if (const auto failure = verifier->recheck(contender, result)) report({*failure});
  };
  std::vector<double> anchor_seconds;
  for (Measurement& measurement : measure(worker, task, verified, inspect)) {
    if (anchor != nullptr && measurement.row.contender == anchor->row.contender) {
      anchor_seconds = measurement.seconds;
    } else {
      measurement.anchor_seconds = anchor_seconds;
      channel.send("measurement", {{"measurement", measurement}});
    }
  }
  for (const Contender* contender : verified) {
    if (const auto failure = verifier->check_after_timing(*contender)) report({*failure});
  }
  return failed;
}

void run_candidate_task(const Worker& worker, Task& task, Goldens& goldens, Guest& guest) {
  guest.admit(task);
  guest.finish(run_task(worker, task, goldens, worker.job.command == "run" && !guest.has_failed()));
}

}  // namespace

void run(const Worker& worker, std::vector<Task>& tasks, Goldens& goldens) {
  const Job& job = worker.job;
  Guest guest(worker);
  for (Task& task : tasks) {
    if (job.finished.contains(task.name)) continue;
    if (!job.candidate) {
      run_task(worker, task, goldens, job.command == "run");
    } else if (job.command != "shrink") {
      run_candidate_task(worker, task, goldens, guest);
    } else if (task.contenders.front().row.case_key() == job.cases.at(0)) {
      guest.shrink(task, goldens);
    }
    worker.ranks.channel().send("done", {{"task", task.name}});
  }
}

}  // namespace assay::bench
