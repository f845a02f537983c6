#include "bench/measure/seating.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "assay/kernel/parallel.h"
#include "bench/verify/threads.h"

namespace assay::bench {
namespace {

// Hyperthreads of one core are often numbered far apart.
std::pair<int, int> socket_and_core(int processor) {
  const std::string folder = fmt::format("/sys/devices/system/cpu/cpu{}/topology/", processor);
  std::pair place{0, 0};
  std::ifstream(folder + "physical_package_id") >> place.first;
  std::ifstream(folder + "core_id") >> place.second;
  return place;
}

// The rank's equal share of the allowed cores, or all of them if its threads would not fit.
cpu_set_t cores_for(int rank, int ranks) {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  std::vector<std::pair<std::pair<int, int>, int>> allowed;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) allowed.emplace_back(socket_and_core(core), core);
  }
  const std::size_t share = allowed.size() / ranks;
  if (std::cmp_less(share, thread_count())) return cores;
  std::ranges::sort(allowed);
  CPU_ZERO(&cores);
  for (const auto& [place, core] : std::span(allowed).subspan(rank * share, share)) {
    CPU_SET(core, &cores);
  }
  return cores;
}

}  // namespace

void seat_rank(const Job& job, int rank) {
  const cpu_set_t cores = cores_for(rank, job.ranks);
  for (const pid_t thread : all_threads()) {
    // The user's own torchrun may have placed its ranks already.
    if (!job.external) sched_setaffinity(thread, sizeof cores, &cores);
    // Gloo's network thread polls for a lock. If it preempts the holder as it wakes, it spins for
    // its whole time slice. A batch thread preempts none.
    const sched_param priority{};
    if (sched_getscheduler(thread) == SCHED_OTHER) {
      sched_setscheduler(thread, SCHED_BATCH, &priority);
    }
  }
}

}  // namespace assay::bench
