#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <set>

namespace assay::bench {

// Calls `body(begin, end)` on ATen's threads, for ranges of `grain` or more that make [0, count).
void in_parallel(std::int64_t count, std::int64_t grain,
                 const std::function<void(std::int64_t, std::int64_t)>& body);

// Those of this process.
std::set<pid_t> all_threads();

// Finds work that a call left running on this process's other threads.
class ThreadWatch {
 public:
  // Made before the call. It watches the threads that the call starts and, if `thorough`, those
  // that are asleep now. That takes longer, because many pools spin for a while before they sleep.
  explicit ThreadWatch(bool thorough);

  // Waits for them all to fall idle. False if one computes for longer than any pool spins.
  bool settles() const;

 private:
  std::set<pid_t> ignored_;
};

}  // namespace assay::bench
