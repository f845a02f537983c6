#pragma once

#include <chrono>

namespace assay::bench {

// Follows how long this process's threads are ready to run while their cores run something else.
class ContentionWatch {
 public:
  ContentionWatch();

  // Their waits since construction, over the time that has passed, and 1 at most.
  double share() const;

 private:
  double waited_before_, stolen_before_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace assay::bench
