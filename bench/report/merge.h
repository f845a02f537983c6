#pragma once

#include <string>
#include <vector>

#include "bench/report/report.h"

// One row from the rows of all ranks. Each vector is indexed by rank.
namespace assay::bench {

struct RankCheck {
  Check check;
  std::string bits;  // A digest of the result that every rank must share, or empty.
};

// The worst status, with the rank that it came from, and the largest error. Unequal bits fail.
Check merge(const std::vector<RankCheck>& ranks);

// The slowest rank's time in each round, and the largest memory.
Measurement merge(const std::vector<Measurement>& ranks);

}  // namespace assay::bench
