#include "bench/cli/commands.h"

#include <fmt/format.h>

#include <filesystem>

#include "bench/report/files.h"
#include "bench/report/terminal.h"
#include "bench/supervise/candidate.h"
#include "bench/supervise/contest.h"
#include "bench/supervise/launch.h"
#include "bench/supervise/process.h"
#include "bench/supervise/supervisor.h"

namespace assay::bench {

namespace fs = std::filesystem;

ExitCode run_command(Job job, const std::string& out) {
  if (!out.empty()) require_writable(out);
  check_candidates(job);
  const TemporaryFolder scratch;
  job.scratch = scratch.path();

  const Report report = run_contest(job);
  write_and_print(out, to_text(report, 1) + '\n', for_terminal(report));
  return outcome(report);
}

ExitCode record_command(Job job, std::optional<int> only_ranks) {
  if (job.originals.empty()) {
    throw InputError("record needs the originals: pass --originals DIR or set ASSAY_ORIGINALS");
  }
  if (!job.check) require_writable(fs::path(job.goldens) / "any.json");
  const TemporaryFolder scratch;
  job.scratch = scratch.path();
  job.device = "cpu";
  // Workers write here, and the goldens change only once every one of them is made.
  const fs::path staged = scratch.path() / "golden";
  fs::create_directory(staged);

  Report report;
  job.grouped = !supervise(job, report).grouped_rows.empty();
  for (job.ranks = 1; job.grouped && job.ranks <= kLargestRecordedWorld; ++job.ranks) {
    if (only_ranks.value_or(job.ranks) == job.ranks) supervise(job, report);
  }

  int agreed = 0, failed = 0;
  for (const Check& check : report.checks) {
    if (check.status == Status::kPass) {
      ++agreed;
    } else {
      ++failed;
      fmt::print("FAIL {}\n  {}\n", printable(check.row.id()), printable(check.reason));
    }
  }
  if (failed > 0) {
    fmt::print("{} of {} goldens failed; nothing was written\n", failed, agreed + failed);
    return kFailed;
  }
  throw_if_interrupted();
  for (const fs::directory_entry& file : fs::directory_iterator(staged)) {
    write_atomically(job.goldens / file.path().filename(), read_file(file, kMaxJsonBytes));
  }
  fmt::print("{} goldens {}\n", agreed,
             job.check ? "agree with the originals" : "written to " + job.goldens);
  return agreed > 0 ? kPassed : kCannotJudge;
}

ExitCode list_command(const Job& job, bool as_json) {
  Json records;
  const auto fault = launch(job, [&](int, const Json& event) {
    if (event.at("event") == "catalog") records = event.at("records");
  });
  if (fault) throw InputError(fault->reason);

  std::vector<Cells> lines{{"utility", "family", "summary", "cases", "divergences"}};
  for (const Json& record : records) {
    lines.push_back({record.at("utility"), record.at("family"), record.at("summary"),
                     std::to_string(record.at("cases").size()),
                     std::to_string(record.at("divergences").size())});
  }
  fmt::print("{}", as_json ? to_text(records, 2) + '\n' : columns(lines, 3));
  return kPassed;
}

}  // namespace assay::bench
