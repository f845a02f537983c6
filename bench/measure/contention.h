#pragma once

#include <chrono>

namespace assay::bench {

// Follows how long this process's threads are ready to run while their cores run something else,
// and how long a virtual machine's host takes the calling thread's core away.
class ContentionWatch {
 public:
  ContentionWatch();

  // Those waits since construction, over the time that has passed, and 1 at most.
  double share() const;

 private:
  int core_;
  double waited_before_, stolen_before_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace assay::bench
