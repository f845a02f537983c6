#include "bench/supervise/contest.h"

#include <fmt/chrono.h>

#include <algorithm>

#include "bench/protocol/repeat.h"
#include "bench/report/text.h"
#include "bench/supervise/merge.h"
#include "bench/supervise/pairs.h"
#include "bench/supervise/shrink.h"
#include "bench/supervise/supervisor.h"

namespace assay::bench {
namespace {

// A result cached on part of the input passes every check, but shows in its time. assay's own
// kernels run so near the floor that a busy machine, by slowing the probe, would fail them.
void fail_skipped_work(Report& report) {
  std::erase_if(report.measurements, [&](const Measurement& m) {
    if (!m.row.is_candidate() || m.floor_rounds.size() < 3 ||
        median(m.seconds) >= std::ranges::min(m.floor_rounds) / 2)
      return false;
    report.check_of(m.row).fail(
        {Kind::kTooFast,
         "it took under half the time that moving its bytes takes, so it skipped work"});
    return true;
  });
}

// Whatever the first process timed, the others check and time again. They are not forked, since
// the children of one server all have one layout in memory.
Report in_each_process(Job job, ForkServer* forks) {
  Options& options = job.options;
  const int rounds = options.rounds;
  const int processes =
      options.budget > 0 ? options.processes : std::min(options.processes, rounds);
  const auto share_of = [&](int process) {
    return std::max(1, (rounds + processes - 1 - process) / processes);
  };
  options.budget /= processes;
  options.rounds = share_of(0);
  Report report = supervise_all(job, forks);
  for (int process = 1; process < processes && !report.measurements.empty(); ++process) {
    if (job.candidate && report.has_wrong_check()) break;
    if (deadline_has_passed(job)) {
      report.mark_cut_short();
      break;
    }
    options.rounds = share_of(process);
    options.device = report.environment.value("device", options.device);
    job.only.clear();
    for (const Measurement& timed : report.measurements) job.only.insert(timed.row.id());
    try {
      pool(report, supervise_all(job));
    } catch (const InputError& error) {
      report.checks.push_back(harness_failure(job, report, "start again", error.what()));
      break;
    }
  }
  fail_skipped_work(report);
  for (Check& check : report.checks) {
    if (check.status == Status::kFail) check.repeat = repeat_command(options, check.row);
  }
  return report;
}

void shrink_leading_failure(const Job& job, const std::string& contender, Report& report,
                            ForkServer* forks) {
  if (job.options.failures.empty() || !job.options.replay.empty()) return;
  std::map<std::string, Check*> by_utility;
  for (Check& check : report.checks) {
    if (check.status != Status::kFail || check.row.contender != contender) continue;
    Check*& leading = by_utility[check.row.utility];
    if (leading == nullptr || tells_more(check, *leading)) leading = &check;
  }
  for (const auto& [utility, leading] : by_utility) shrink(job, *leading, forks);
}

Report run_candidate(Job job, const Candidate& candidate, ForkServer* forks) {
  job.candidate = candidate;
  Report report = in_each_process(job, forks);
  const int failed = report.count(Status::kFail), skipped = report.count(Status::kSkipped);
  const int passed = static_cast<int>(report.checks.size()) - failed - skipped;
  fmt::print(stderr, "{} for {} {}: {} passed, {} failed, {} skipped\n", printable(candidate.name),
             candidate.utility,
             report.has_wrong_check() ? "is wrong"
             : failed > 0             ? "misses the bound"
             : report.is_cut_short()  ? "was stopped by the deadline"
             : passed > 0             ? "passes"
                                      : "was not checked",
             passed, failed, skipped);
  if (job.options.times && outcome(report) == kPassed && report.measurements.empty()) {
    fmt::print(stderr, "{} was not timed: it took no workload; --dtype and --shape choose others\n",
               printable(candidate.name));
  }
  if (report.has_wrong_check()) report.measurements.clear();
  for (Measurement& m : report.measurements) m.near_miss = failed > 0;
  shrink_leading_failure(job, candidate.name, report, forks);
  return report;
}

Report run_this_build(const Job& job) {
  std::optional<ForkServer> server;
  if (!job.options.candidates.empty() && job.options.device != "cuda")
    server.emplace(ForkServer::Serves::kThisBuild);
  ForkServer* forks = server ? &*server : nullptr;
  Report theirs;
  for (const Candidate& candidate : candidates_of(job.options.candidates)) {
    theirs.append(run_candidate(job, candidate, forks));
  }
  Report report = in_each_process(job, forks);
  // In a user's catalog, `tuned` is the user's kernel.
  if (!job.options.catalog.empty()) shrink_leading_failure(job, "tuned", report, forks);
  report.append(theirs);
  return report;
}

}  // namespace

Report run_contest(Job job, const ThresholdOf& threshold_of) {
  Json asked = describe(job.options);
  asked["method"] = kMethod;
  asked["started"] = fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)));
  const Against against = std::exchange(job.options.against, {});
  std::optional<ForkServer> server;
  if (against.is_given() && job.options.device != "cuda")
    server.emplace(ForkServer::Serves::kTwoBuilds);
  const std::vector<Match> matches = matches_of(job, against, server ? &*server : nullptr);
  const auto baseline =
      matches.empty() ? nullptr : std::make_shared<Report>(check_baseline(matches));
  Report report = run_this_build(job);
  report.environment.update(asked);
  report.baseline = baseline;
  if (baseline) time_in_pairs(matches, threshold_of, report);
  return report;
}

}  // namespace assay::bench
