#pragma once

#include <sys/types.h>

#include <cstdint>

#include "bench/supervise/job.h"

// The cap is on resident memory, watched from outside. A limit on address space would not do: CUDA
// reserves far more than it uses.
namespace assay::bench {

// 0 for a process that has ended.
std::int64_t resident_bytes(pid_t process);

// The job's own cap, or each rank's share of three quarters of the memory that is free now.
std::int64_t memory_cap(const Job& job);

}  // namespace assay::bench
