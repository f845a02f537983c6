#pragma once

#include <sys/types.h>

#include <set>

namespace assay::bench {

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
