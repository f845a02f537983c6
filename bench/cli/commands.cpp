#include "bench/cli/commands.h"

#include <fmt/format.h>

#include <filesystem>

#include "bench/gate/policy.h"
#include "bench/render/columns.h"
#include "bench/render/terminal.h"
#include "bench/report/files.h"
#include "bench/report/text.h"
#include "bench/supervise/contest.h"
#include "bench/supervise/supervisor.h"

namespace assay::bench {

namespace fs = std::filesystem;

ExitCode run_command(Job job, const std::string& out, const std::string& policy, bool verbose) {
  if (!out.empty()) require_writable(out, {policy});
  check_candidates(job.options);
  const gate::Policy rules = policy.empty() ? gate::Policy() : gate::read_policy(policy);
  const TemporaryFolder scratch;
  job.scratch = scratch.path();

  const Report report =
      run_contest(job, [&](const Row& row) { return rules.thresholds_for(row).time_percent; });
  write_and_print(out, to_text(report, 1) + '\n', render::for_terminal(report, verbose));
  return outcome(report);
}

ExitCode record_command(Job job, std::optional<int> only_ranks) {
  const bool checks = job.step == Step::kCheckGoldens;
  if (!checks && !job.options.goldens.empty())
    require_writable(fs::path(job.options.goldens) / "any.json");
  const TemporaryFolder scratch;
  job.scratch = scratch.path();
  job.options.device = "cpu";
  // Workers write here, and the goldens change only once every one of them is made.
  const fs::path staged = scratch.path() / "golden";
  fs::create_directory(staged);

  Report report;
  job.grouped = !supervise(job, report).grouped_rows.empty();
  for (job.options.ranks = 1; job.grouped && job.options.ranks <= kLargestRecordedWorld;
       ++job.options.ranks) {
    if (only_ranks.value_or(job.options.ranks) == job.options.ranks) supervise(job, report);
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
  const fs::path folder = report.environment.at("goldens");
  for (const fs::directory_entry& file : fs::directory_iterator(staged)) {
    fs::create_directory(folder);
    write_atomically(folder / file.path().filename(), read_file(file, kMaxJsonBytes));
  }
  fmt::print("{} goldens {}\n", agreed,
             checks ? "agree with the originals" : "written to " + folder.string());
  return agreed > 0 ? kPassed : kCannotJudge;
}

ExitCode list_command(const Job& job, bool as_json) {
  Json records;
  const auto fault = Workers(job, [&](int, const event::Event& event) {
                       if (const auto* listed = std::get_if<event::Listed>(&event))
                         records = listed->records;
                     }).finish();
  if (fault) throw InputError(fault->problem.text);

  std::vector<render::Cells> lines{{"utility", "family", "summary", "cases", "divergences"}};
  for (const Json& record : records) {
    lines.push_back({record.at("utility"), record.at("family"), record.at("summary"),
                     std::to_string(record.at("cases").size()),
                     std::to_string(record.at("divergences").size())});
  }
  fmt::print("{}", as_json ? to_text(records, 2) + '\n' : render::columns(lines, 3));
  return kPassed;
}

}  // namespace assay::bench
