#include "bench/supervise/shrink.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "bench/protocol/repeat.h"
#include "bench/report/files.h"
#include "bench/supervise/progress.h"
#include "bench/supervise/supervisor.h"

namespace assay::bench {
namespace {

namespace fs = std::filesystem;

constexpr double kSearchSeconds = 5;
// A smaller input may hang a candidate that only got the larger one wrong.
constexpr double kLongestTrial = 30;
constexpr char kNoTime[] = "the deadline had passed";
constexpr std::size_t kLargestFile = std::size_t{1} << 30;

// The search depends only on its trials' outcomes. So when a trial ends the worker, that is the
// outcome, and the next worker is given them all and carries on from there.
event::Shrunk search(Job job, const Row& row, ForkServer* forks) {
  job.step = Step::kShrink;
  job.options.timeout = std::min(job.options.timeout, kLongestTrial);
  Progress progress;
  progress.show("shrinking the input of " + row.id());

  std::optional<event::Shrunk> found;
  std::optional<double> deadline;
  const auto add_trial = [&](const std::string& signature) {
    job.so_far.trials.push_back(signature);
    deadline = deadline.value_or(now() + kSearchSeconds);
  };
  const OnEvent on_event = [&](int, const event::Event& event) {
    if (const auto* tried = std::get_if<event::Tried>(&event)) add_trial(tried->signature);
    if (const auto* shrunk = std::get_if<event::Shrunk>(&event)) found = *shrunk;
  };
  for (int overtime = 0; overtime < 2;) {
    job.so_far.shrink_seconds = deadline ? *deadline - now() : kSearchSeconds;
    overtime += job.so_far.shrink_seconds <= 0 ? 1 : 0;
    const auto fault =
        Workers(job, on_event, forks).finish([&] { return deadline_has_passed(job); });
    if (found) return *found;
    if (fault && !fault->problem) return {kNoTime};
    if (!fault || fault->problem.kind == Kind::kLoading || fault->task.empty()) break;
    add_trial(fault->row == row.id() ? fault->problem.signature() : "");
  }
  return {"its process did not survive the search"};
}

// How the candidate fails on a saved input in a new process, or nothing if it passes.
std::string replay(Job job, const fs::path& file, ForkServer* forks) {
  job.step = Step::kVerify;
  job.options.replay = {file};
  job.options.cases.clear();
  Report report;
  supervise(job, report, forks);
  const auto failed = std::ranges::find_if(report.checks, [](const Check& check) {
    return check.status == Status::kFail && check.row.is_judged();
  });
  return failed == report.checks.end() ? "" : failed->reason;
}

// The name ends in a digest, so that a later run cannot change what an earlier command repeats.
fs::path keep(const fs::path& file, const fs::path& folder, const Row& row) {
  const std::string bytes = read_file(file, kLargestFile);
  std::string name = row.utility + "-" + row.contender.substr(row.contender.rfind(':') + 1);
  std::ranges::replace_if(name, [](unsigned char c) { return !std::isalnum(c) && c != '-'; }, '_');
  fs::path path = folder / fmt::format("{:.200}-{:08x}.safetensors", name,
                                       static_cast<std::uint32_t>(std::hash<std::string>()(bytes)));
  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    throw InputError(fmt::format("cannot create {}: {}", folder.string(), error.message()));
  write_atomically(path, bytes);
  return path;
}

std::string obstacle(const Check& failure) {
  if (failure.row.backend) return "the case runs on ranks";
  if (failure.kind == Kind::kCatalog) return "the fault is the catalog's";
  if (failure.kind == Kind::kLoading || failure.kind == Kind::kHarness)
    return "no input had been passed yet";
  return failure.problem().was_stopped() ? "each trial would run into the limit again" : "";
}

}  // namespace

void shrink(const Job& whole, Check& failure, ForkServer* forks) {
  const Row& row = failure.row;
  const auto give_up = [&](const std::string& why) { failure.shrunk = "not shrunk: " + why; };
  if (const std::string why = obstacle(failure); !why.empty()) return give_up(why);

  Job job = whole;
  job.options.cases = {row.case_key()};
  job.so_far.choices = failure.choices;
  if (!job.candidate) {
    job.options.names = {row.utility};
    job.options.candidates.clear();
  }
  try {
    const event::Shrunk found = search(job, row, forks);
    if (!found.alone) failure.repeat = repeat_command(whole.options, row, /*whole_utility=*/true);
    if (!found.saved) return give_up(found.note);
    const fs::path file = fs::path(job.scratch) / kShrunkFile;
    const std::string reason = replay(job, file, forks);
    if (reason.empty()) {
      return give_up(deadline_has_passed(job) ? kNoTime
                                              : "the smaller input fails only after other calls");
    }
    job.options.replay = {keep(file, job.options.failures, row)};
    failure.shrunk = fmt::format("shrunk to {}: {}", found.note, reason);
    failure.repeat = repeat_command(job.options, row);
  } catch (const InputError& error) {
    give_up(error.what());
  }
}

}  // namespace assay::bench
