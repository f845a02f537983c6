#pragma once

#include <vector>

#include "bench/protocol/events.h"

// One row from those of several ranks, or of several processes.
namespace assay::bench {

// By rank. The worst status, with the rank that it came from, and the largest error. Unequal bits
// fail.
Check merge(const std::vector<event::Checked>& ranks);

// The slowest rank's time in each round, and the largest memory and counts.
Measurement merge(const std::vector<Measurement>& ranks);

// Adds what one more process found. A row gets its worst check and the rounds of every process, and
// keeps the first one's memory and counts. A timed row that this process did not time loses its
// time, and one that it did not check fails, unless the deadline had stopped the process.
void pool(Report& report, const Report& later);

}  // namespace assay::bench
