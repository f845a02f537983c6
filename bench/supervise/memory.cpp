#include "bench/supervise/memory.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>

namespace assay::bench {
namespace {

std::int64_t available_bytes() {
  std::int64_t bytes = std::numeric_limits<std::int64_t>::max();
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (std::int64_t kib = 0; word == "MemAvailable:" && meminfo >> kib) bytes = kib * 1024;
  }
  // A container's limit, under either version of control groups. "max" is no number, and no limit.
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (std::int64_t limit = 0; std::ifstream(file) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

}  // namespace

std::int64_t resident_bytes(pid_t process) {
  std::int64_t mapped = 0, resident = 0;
  std::ifstream(fmt::format("/proc/{}/statm", process)) >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

std::int64_t memory_cap(const Job& job) {
  if (job.memory_cap > 0) return job.memory_cap;
  return available_bytes() / 4 * 3 / (job.grouped ? job.ranks : 1);
}

}  // namespace assay::bench
