#include "bench/supervise/contest.h"

#include <fmt/format.h>

#include <algorithm>

#include "bench/cli/repeat.h"
#include "bench/report/failures.h"
#include "bench/report/pool.h"
#include "bench/report/terminal.h"
#include "bench/supervise/candidate.h"
#include "bench/supervise/launch.h"
#include "bench/supervise/shrink.h"
#include "bench/supervise/supervisor.h"

namespace assay::bench {
namespace {

int count(const Report& report, Status status) {
  return static_cast<int>(std::ranges::count(report.checks, status, &Check::status));
}

void add_repeats(const Job& job, Report& report) {
  for (Check& check : report.checks) {
    if (check.status == Status::kFail) check.repeat = repeat_command(job, check.row);
  }
}

Report run_others(Job job, Nursery* nursery) {
  Report report;
  const Supervised alone = supervise(job, report, nursery);
  // The ranks of the user's torchrun are waiting to be told, even if there is nothing for them.
  if (!alone.grouped_rows.empty() || job.external) {
    job.grouped = true;
    supervise(job, report, nursery, alone.grouped_rows);
  }
  return report;
}

Report verify_and_time(Job job, Nursery* nursery) {
  Report report;
  const Supervised alone = supervise(job, report, nursery);
  // The user's ranks cannot be started once more, so they report these cases as skipped.
  if (alone.grouped_rows.empty() || job.external) return report;
  job.grouped = true;
  job.given_up = alone.given_up;
  carry_failures(report, job);
  supervise(job, report, nursery, alone.grouped_rows);
  return report;
}

// Whatever the first process timed, the others check and time again. They do not come from the
// nursery, whose children all have one layout in memory.
Report in_each_process(Report (&run)(Job, Nursery*), Job job, Nursery* nursery) {
  const int rounds = job.rounds,
            processes = job.budget > 0 ? job.processes : std::min(job.processes, rounds);
  const auto share_of = [&](int process) {
    return std::max(1, (rounds + processes - 1 - process) / processes);
  };
  job.budget /= processes;
  job.rounds = share_of(0);
  Report report = run(job, nursery);
  job.device = report.environment.value("device", job.device);
  for (int process = 1; process < processes && !report.measurements.empty(); ++process) {
    if (job.candidate && count(report, Status::kFail) > 0) break;
    if (deadline_has_passed(job)) {
      report.mark_cut_short();
      break;
    }
    job.rounds = share_of(process);
    job.again.clear();
    for (const Measurement& timed : report.measurements) {
      job.again[timed.row.work()].insert(timed.row.contender);
    }
    try {
      pool(report, run(job, nullptr));
    } catch (const InputError& error) {
      report.checks.push_back(
          {harness_row(job, "start again", job.device, 1), Status::kFail, error.what()});
      break;
    }
  }
  add_repeats(job, report);
  return report;
}

Report run_candidate(const Job& job, const Candidate& candidate, Nursery* nursery) {
  Report report = in_each_process(verify_and_time, job, nursery);
  const int failed = count(report, Status::kFail), skipped = count(report, Status::kSkipped);
  const int passed = static_cast<int>(report.checks.size()) - failed - skipped;
  fmt::print(stderr, "{} for {} {}: {} passed, {} failed, {} skipped\n", printable(candidate.name),
             candidate.utility,
             failed > 0              ? "is wrong"
             : report.is_cut_short() ? "was stopped by the deadline"
             : passed > 0            ? "passes"
                                     : "was not checked",
             passed, failed, skipped);
  if (job.command == "run" && outcome(report) == kPassed && report.measurements.empty()) {
    fmt::print(stderr, "{} was not timed: it took no workload; --dtype and --shape choose others\n",
               printable(candidate.name));
  }
  if (failed == 0) return report;

  report.measurements.clear();
  if (!job.failures.empty() && job.replay.empty()) {
    shrink(job, *std::ranges::min_element(report.checks, tells_more), nursery);
  }
  return report;
}

}  // namespace

Report run_contest(Job job) {
  if (job.candidates.empty()) return in_each_process(run_others, job, nullptr);

  std::optional<Nursery> started;
  Nursery* nursery = job.device == "cuda" ? nullptr : &started.emplace();
  std::vector<Report> theirs;
  for (const Candidate& candidate : candidates_of(job)) {
    job.candidate = theirs.size();
    theirs.push_back(run_candidate(job, candidate, nursery));
  }
  job.candidate.reset();
  Report report = in_each_process(run_others, job, nursery);
  for (const Report& part : theirs) {
    if (part.is_cut_short()) report.mark_cut_short();
    std::ranges::copy(part.checks, std::back_inserter(report.checks));
    std::ranges::copy(part.measurements, std::back_inserter(report.measurements));
  }
  return report;
}

}  // namespace assay::bench
