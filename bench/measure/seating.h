#pragma once

#include "bench/supervise/job.h"

namespace assay::bench {

// Keeps a CPU rank's threads from stalling each other or another rank's. Threads started later
// inherit this. A system that refuses it only gets noisier times.
void seat_rank(const Job& job, int rank);

}  // namespace assay::bench
