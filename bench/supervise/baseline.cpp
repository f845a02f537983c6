#include "bench/supervise/pairs.h"

#include <unistd.h>

#include "bench/report/files.h"
#include "bench/supervise/supervisor.h"

namespace assay::bench {
namespace {

std::string folder_of(const Against& against, const std::string& scratch) {
  const std::string answer = scratch + "/baseline";
  const bool is_built = against.commit.empty();
  ProcessTree script(
      {installation::python(), installation::site() / "assay_builds.py", "--answer=" + answer,
       is_built ? "--folder=" + against.folder : "--commit=" + against.commit},
      {{}});
  for (; script.running(); usleep(20'000)) throw_if_interrupted();
  if (!std::filesystem::exists(answer)) {
    throw InputError("cannot run against " + (is_built ? against.folder : against.commit));
  }
  return read_file(answer, kMaxJsonBytes);
}

}  // namespace

std::vector<Match> matches_of(const Job& job, const Against& against) {
  std::vector<Match> matches;
  Match match{job, job};
  match.theirs.is_baseline = true;
  match.theirs.options.originals.clear();
  match.theirs.options.peers = false;
  if (against.has_build()) {
    match.theirs.library = folder_of(against, job.scratch);
    matches.push_back(match);
  }
  for (const Candidate& candidate : candidates_of(job.options.candidates)) {
    for (Candidate older : candidates_of(against.candidates)) {
      if (older.utility != candidate.utility) continue;
      older.name = candidate.name;  // So that their rows have the same ids.
      match.ours.candidate = candidate;
      match.theirs.candidate = older;
      matches.push_back(match);
    }
  }
  return matches;
}

Report check_baseline(const std::vector<Match>& matches) {
  Report baseline;
  for (const Match& match : matches) {
    Job job = match.theirs;
    job.options.rounds = 1;
    job.options.budget = 0;
    try {
      baseline.append(supervise_all(job));
    } catch (const InputError& error) {
      throw InputError(std::string("on the side of --against: ") + error.what());
    }
  }
  std::erase_if(baseline.checks,
                [](const Check& check) { return check.status == Status::kSkipped; });
  return baseline;
}

}  // namespace assay::bench
