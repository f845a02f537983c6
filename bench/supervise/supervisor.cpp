#include "bench/supervise/supervisor.h"

#include <fmt/format.h>

#include <utility>

#include "bench/report/terminal.h"
#include "bench/supervise/candidate.h"
#include "bench/supervise/launch.h"
#include "bench/supervise/ledger.h"
#include "bench/supervise/progress.h"

namespace assay::bench {

Row harness_row(const Job& job, const std::string& step, const std::string& device, int ranks) {
  return {.utility = kHarnessUtility,
          .case_name = step,
          .contender = job.candidate ? candidates_of(job).at(*job.candidate).name : "tuned",
          .device = device,
          .ranks = ranks};
}

Supervised supervise(Job job, Report& report, Nursery* nursery, const std::vector<Row>& expected) {
  const int ranks = job.grouped ? job.ranks : 1;
  Ledger ledger(ranks);
  Progress progress;
  const std::string who = job.candidate ? candidates_of(job).at(*job.candidate).name + " " : "";
  bool timing = !job.again.empty();
  const auto on_event = [&](int rank, const Json& event) {
    ledger.heard(rank, event);
    if (rank != 0) return;
    if (event.at("event") == "loading") {
      progress.show(who + "is loading");
    } else if (event.at("event") == "timing" && !std::exchange(timing, true)) {
      // Timing may take its whole budget, and the first verdict should not wait for that.
      progress.show("");
      fmt::print(stderr, "{}is right so far{}; timing it\n", printable(who),
                 job.grouped ? " on ranks" : "");
    } else if (event.at("event") == "begin") {
      progress.show(fmt::format("{}[{}/{}] {}", who, ledger.tasks_done() + 1, ledger.tasks(),
                                event.at("task").get<std::string>()));
    }
  };

  const int max_failures = job.max_failures;
  std::optional<Fault> fault;
  do {
    progress.show(job.grouped ? fmt::format("starting {} rank(s)", ranks) : "starting");
    fault = launch(job, on_event, nursery,
                   [&] { return (job.grouped || ledger.has_plan()) && deadline_has_passed(job); });
    if (fault && fault->stopped) {
      ledger.stop_at_deadline(expected);
      fault.reset();
    }
    if (fault) ledger.charge(*fault, job);
    if (fault && job.candidate) {
      Report so_far;
      ledger.add_to(so_far);
      job.max_failures = max_failures;
      carry_failures(so_far, job);
    }
    // The user's torchrun owns its ranks, and only it could start them again.
  } while (fault && !fault->task.empty() && !(job.grouped && job.external));
  ledger.add_to(report);

  if (fault && fault->task.empty()) {
    if (ledger.tasks() == 0 && !job.grouped) throw InputError(fault->reason);
    const Row row =
        harness_row(job, "start", report.environment.value("device", job.device), ranks);
    report.checks.push_back({row, Status::kFail, fault->reason});
  }
  return {ledger.grouped_rows(), job.given_up};
}

}  // namespace assay::bench
