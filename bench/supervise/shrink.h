#pragma once

#include "bench/report/report.h"
#include "bench/supervise/job.h"
#include "bench/supervise/nursery.h"

namespace assay::bench {

// Has workers look for a smaller input on which the job's candidate fails in the same way, and
// saves it in the job's folder of failures. Sets the check's `shrunk`, and its `repeat` to a
// command that was seen to fail in a new process. Trouble on the way only changes that note.
void shrink(const Job& job, Check& failure, Nursery* nursery);

}  // namespace assay::bench
