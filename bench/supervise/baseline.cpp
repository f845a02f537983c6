#include "bench/supervise/pairs.h"

#include <unistd.h>

#include <algorithm>

#include "bench/protocol/installation.h"
#include "bench/report/files.h"
#include "bench/supervise/supervisor.h"

namespace assay::bench {
namespace {

// Gives the old side its library, or its checkout of the user's own repository.
void find_old_side(const Against& against, Job& theirs) {
  const std::string answer = theirs.scratch + "/baseline";
  const bool is_built = against.commit.empty();
  std::vector<std::string> command{
      installation::python(), installation::site() / "assay_builds.py", "--answer=" + answer,
      is_built ? "--folder=" + against.folder : "--commit=" + against.commit,
      "--catalog=" + theirs.options.catalog};
  if (!theirs.options.candidates.empty()) command.emplace_back("--candidates");
  ProcessTree script(command, {{}});
  for (; script.running(); usleep(20'000)) throw_if_interrupted();
  if (!std::filesystem::exists(answer)) {
    throw InputError("cannot run against " + (is_built ? against.folder : against.commit));
  }
  const std::string folders = read_file(answer, kMaxJsonBytes);
  const std::size_t between = folders.find('\0');
  if (between == std::string::npos) {
    theirs.library = folders;
    return;
  }
  theirs.old_checkout = folders.substr(0, between);
  theirs.checkout = folders.substr(between + 1);
  std::string& inputs = theirs.options.inputs;
  if (!inputs.empty()) inputs = std::filesystem::absolute(inputs);
}

}  // namespace

std::vector<Match> matches_of(const Job& job, const Against& against, ForkServer* forks) {
  std::vector<Match> matches;
  Match match{job, job};
  match.theirs.is_baseline = true;
  match.theirs.options.originals.clear();
  match.theirs.options.peers = false;
  if (against.has_build()) find_old_side(against, match.theirs);
  const std::string old_checkout = match.theirs.old_checkout;
  if (against.has_build() && (old_checkout.empty() || !job.options.catalog.empty())) {
    matches.push_back(match);
  }
  const std::vector<Candidate> olders = candidates_of(against.candidates);
  for (const Candidate& candidate : candidates_of(job.options.candidates)) {
    const auto older = std::ranges::find(olders, candidate.utility, &Candidate::utility);
    const bool is_named = older != olders.end();
    if (!is_named && old_checkout.empty()) continue;
    match.ours.candidate = candidate;
    match.theirs.candidate = is_named ? *older : candidate;
    match.theirs.candidate->name = candidate.name;  // So that their rows have the same ids.
    match.theirs.old_checkout = is_named ? "" : old_checkout;
    matches.push_back(match);
  }
  for (Match& each : matches) each.forks = each.theirs.old_checkout.empty() ? forks : nullptr;
  return matches;
}

Report check_baseline(const std::vector<Match>& matches) {
  Report baseline;
  for (const Match& match : matches) {
    Job job = match.theirs;
    job.options.rounds = 1;
    job.options.budget = 0;
    try {
      baseline.append(supervise_all(job, match.forks));
    } catch (const InputError& error) {
      throw InputError(std::string("on the side of --against: ") + error.what());
    }
  }
  std::erase_if(baseline.checks,
                [](const Check& check) { return check.status == Status::kSkipped; });
  return baseline;
}

}  // namespace assay::bench
