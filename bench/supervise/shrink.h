#pragma once

#include "bench/protocol/job.h"
#include "bench/report/report.h"
#include "bench/supervise/fork_server.h"

namespace assay::bench {

// Has workers look for a smaller input on which the job's candidate fails in the same way, and
// saves it in the job's folder of failures. Sets the check's `shrunk`, and its `repeat` to a
// command that was seen to fail in a new process. Trouble on the way only changes that note.
void shrink(const Job& job, Check& failure, ForkServer* forks);

}  // namespace assay::bench
