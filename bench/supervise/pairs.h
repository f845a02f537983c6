#pragma once

#include <functional>
#include <vector>

#include "bench/protocol/events.h"
#include "bench/supervise/fork_server.h"

// The old side of a paired run. Its workers are this build's, with this build's catalog, so that
// both sides do the same work and are timed in the same way. Only the library or the candidate is
// the old one. A user's catalog names its kernels, so it comes from the old checkout with them.
namespace assay::bench {

// Two jobs whose rows take turns: those of the two libraries, or of two versions of a candidate.
struct Match {
  Job ours, theirs;
  // Both sides' workers come from it, and so share their luck in the layout of Python and Torch.
  // None with an old checkout, which may hold the very packages that a server imports.
  ForkServer* forks = nullptr;
};

// It builds the commit that `against` names, if need be. Throws InputError if that build cannot
// run.
std::vector<Match> matches_of(const Job& job, const Against& against, ForkServer* forks);

// Verifies the old side's workloads, and measures their memory and counts.
Report check_baseline(const std::vector<Match>& matches);

// The slowdown, in percent, that the gate will allow a row.
using ThresholdOf = std::function<double(const Row&)>;

// Times each row that the report and its baseline both measured, in fresh pairs of processes that
// take turns call by call, until it is decided or the last look has come. A crash, a hang or an
// exception fails the row on its side.
void time_in_pairs(const std::vector<Match>& matches, const ThresholdOf& threshold_of,
                   Report& report);

}  // namespace assay::bench
