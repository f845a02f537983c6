#include "bench/measure/seating.h"

#include <sched.h>

#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "assay/kernel/parallel.h"

namespace assay::bench {
namespace {

// The rank's equal share of the allowed cores, or all of them if its threads would not fit.
cpu_set_t cores_for(int rank, int ranks) {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  std::vector<int> allowed;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) allowed.push_back(core);
  }
  const std::size_t share = allowed.size() / ranks;
  if (std::cmp_less(share, thread_count())) return cores;
  CPU_ZERO(&cores);
  for (const int core : std::span(allowed).subspan(rank * share, share)) CPU_SET(core, &cores);
  return cores;
}

}  // namespace

void seat_rank(const Job& job, int rank) {
  // The user's own torchrun may have placed its ranks already.
  const cpu_set_t cores = job.external ? cores_for(0, 1) : cores_for(rank, job.ranks);
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    const pid_t thread = std::stoi(entry.path().filename());
    sched_setaffinity(thread, sizeof cores, &cores);
    // Gloo's network thread polls for a lock. If it preempts the holder as it wakes, it spins for
    // its whole time slice. A batch thread preempts none.
    const sched_param priority{};
    if (sched_getscheduler(thread) == SCHED_OTHER) {
      sched_setscheduler(thread, SCHED_BATCH, &priority);
    }
  }
}

}  // namespace assay::bench
