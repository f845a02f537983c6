#include "bench/worker/measure/affinity.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "bench/protocol/clock.h"
#include "bench/worker/measure/ticks.h"
#include "bench/worker/new_threads.h"
#include "bench/worker/threads.h"

namespace assay::bench {
namespace {

cpu_set_t all_cores;
bool shares_with_ranks = false;  // Then the first threads of all ranks would meet on one core.

// Hyperthreads of one core are often numbered far apart.
std::pair<int, int> socket_and_core(int processor) {
  static std::map<int, std::pair<int, int>> known;
  const auto [entry, is_new] = known.try_emplace(processor);
  if (is_new) {
    const std::string folder = fmt::format("/sys/devices/system/cpu/cpu{}/topology/", processor);
    std::ifstream(folder + "physical_package_id") >> entry->second.first;
    std::ifstream(folder + "core_id") >> entry->second.second;
  }
  return entry->second;
}

// One of so many equal shares of the cores, or all of them if a share would have under `least`.
cpu_set_t share_of(const cpu_set_t& cores, std::int64_t index, int shares, int least) {
  std::vector<std::pair<std::pair<int, int>, int>> allowed;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) allowed.emplace_back(socket_and_core(core), core);
  }
  const std::size_t size = allowed.size() / shares;
  if (std::cmp_less(size, least)) return cores;
  std::ranges::sort(allowed);
  cpu_set_t share{};
  for (const auto& [place, core] : std::span(allowed).subspan(index * size, size))
    CPU_SET(core, &share);
  return share;
}

}  // namespace

void pin_rank(const Job& job, int rank) {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  const int allowed = CPU_COUNT(&cores);
  cores = share_of(cores, rank, job.world(), at::get_num_threads());
  shares_with_ranks = job.world() > 1 && (job.external || CPU_COUNT(&cores) == allowed);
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

ThreadsApart::ThreadsApart(const Device& device) {
  sched_getaffinity(0, sizeof all_cores, &all_cores);
  if (!device.is_cpu() || shares_with_ranks) return;
  const int threads = at::get_num_threads();
  std::vector<cpu_set_t> shares(threads);
  for (int thread = 0; thread < threads; ++thread)
    shares[thread] = share_of(all_cores, thread, threads, 1);
  in_parallel(threads, 1, [&](std::int64_t thread, std::int64_t) {
    sched_setaffinity(0, sizeof all_cores, &shares[thread]);
  });
  start_new_threads_on(&all_cores);
}

ThreadsApart::~ThreadsApart() {
  start_new_threads_on(nullptr);
  sched_setaffinity(0, sizeof all_cores, &all_cores);
}

void yield_cores() {
  in_parallel(at::get_num_threads(), 1, [](std::int64_t, std::int64_t) { sched_yield(); });
}

void wait_for_room_between_ticks(double seconds) {
  timespec coarse{};
  clock_getres(CLOCK_MONOTONIC_COARSE, &coarse);
  const double period = 1e-9 * static_cast<double>(coarse.tv_nsec);
  // A thread that loses its core at one tick is likely to get it back at another.
  for (int tries = 0; tries < 4; ++tries) {
    const double time = now(), start = start_between_ticks(time, seconds, period);
    if (start == time) return;
    while (now() < start) {
    }
    in_parallel(at::get_num_threads(), 1, [](std::int64_t, std::int64_t) {});
  }
}

}  // namespace assay::bench
