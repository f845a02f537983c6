#pragma once

#include <string>
#include <vector>

#include "bench/report/report.h"
#include "bench/supervise/job.h"

namespace assay::bench {

// One `--candidate UTILITY=TARGET`.
struct Candidate {
  std::string option;
  std::string utility;
  std::string target;
  // "candidate:FILE:FUNCTION". FILE keeps its folders only where two would share a name otherwise.
  std::string name;
};

// In the job's order. It accepts any text, since the options may come from a report.
std::vector<Candidate> candidates_of(const Job& job);

// Throws InputError for a mistake in the job's candidates that shows without loading them.
void check_candidates(const Job& job);

// Tells the next launch of the job's candidate what its failures in `earlier` launches mean for it.
void carry_failures(const Report& earlier, Job& job);

}  // namespace assay::bench
