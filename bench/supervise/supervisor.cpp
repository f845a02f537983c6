#include "bench/supervise/supervisor.h"

#include <utility>

#include "bench/report/text.h"
#include "bench/supervise/ledger.h"
#include "bench/supervise/progress.h"

namespace assay::bench {

Check harness_failure(const Job& job, const Report& report, const std::string& step,
                      const std::string& reason) {
  const Row row{.utility = kHarnessUtility,
                .case_name = step,
                .contender = job.candidate ? job.candidate->name : "tuned",
                .device = report.environment.value("device", job.options.device),
                .ranks = job.world()};
  return failed(row, {Kind::kHarness, reason});
}

Supervised supervise(Job job, Report& report, ForkServer* forks, const std::vector<Row>& expected) {
  Ledger ledger(job.world());
  Progress progress;
  const std::string who = job.is_baseline ? "the baseline "
                          : job.candidate ? job.candidate->name + " "
                                          : "";
  bool has_said_so = job.is_baseline || !job.only.empty();
  const auto on_event = [&](int rank, const event::Event& event) {
    ledger.heard(rank, event);
    if (rank != 0) return;
    if (std::holds_alternative<event::Loading>(event)) {
      progress.show(who + "is loading");
    } else if (std::holds_alternative<event::RightSoFar>(event) &&
               !std::exchange(has_said_so, true)) {
      // Timing may take its whole budget, and the first verdict should not wait for that.
      progress.show("");
      fmt::print(stderr, "{}is right so far{}; timing it\n", printable(who),
                 job.grouped ? " on ranks" : "");
    } else if (const auto* begun = std::get_if<event::Begun>(&event)) {
      progress.show(
          fmt::format("{}[{}/{}] {}", who, ledger.tasks_done() + 1, ledger.tasks(), begun->task));
    }
  };

  const int failures = job.so_far.failures;
  std::optional<Fault> fault;
  do {
    progress.show(job.grouped ? fmt::format("starting {} rank(s)", job.world()) : "starting");
    fault = Workers(job, on_event, forks).finish([&] {
      return (job.grouped || ledger.has_plan()) && deadline_has_passed(job);
    });
    if (fault && !fault->problem) {
      ledger.stop_at_deadline(expected);
      fault.reset();
    }
    if (fault) ledger.charge(*fault, job);
    Report so_far;
    ledger.add_to(so_far);
    job.so_far.failures = failures + so_far.count(Status::kFail);
    job.so_far.is_wrong |= so_far.has_wrong_check();
    // The user's torchrun owns its ranks, and only it could start them again.
  } while (fault && !fault->task.empty() && !(job.grouped && job.external));
  ledger.add_to(report);

  if (fault && fault->task.empty()) {
    if (ledger.tasks() == 0 && !job.grouped) throw InputError(fault->problem.text);
    report.checks.push_back(harness_failure(job, report, "start", fault->problem.text));
  }
  return {ledger.grouped_rows(), job.so_far};
}

Report supervise_all(Job job, ForkServer* forks) {
  Report report;
  const Supervised alone = supervise(job, report, forks);
  // The ranks of the user's torchrun wait to be told, even of nothing. They start only once, so
  // they report a candidate's cases as skipped.
  if (job.external ? job.candidate.has_value() : alone.grouped_rows.empty()) return report;
  job.grouped = true;
  job.so_far = {.failures = alone.so_far.failures,
                .is_wrong = alone.so_far.is_wrong,
                .given_up = alone.so_far.given_up};
  supervise(job, report, forks, alone.grouped_rows);
  return report;
}

}  // namespace assay::bench
