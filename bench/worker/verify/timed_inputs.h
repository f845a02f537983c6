#pragma once

#include <vector>

#include "bench/worker/verify/inputs.h"

namespace assay::bench {

// A workload's arguments, with values that no contender has seen in any call before. So a cache
// keyed on their content saves no time, and one keyed on anything else gives a wrong last result.
class TimedInputs : public Inputs {
 public:
  static constexpr int kLastVariant = 2;

  TimedInputs(const Worker& worker, const Task& task);

  // In place: the first values but for one word, another each time, or else the last values.
  void renew(bool last);

 private:
  struct Bytes {
    at::Tensor mine, theirs;
  };

  std::vector<Bytes> whole_;  // The largest first.
  std::vector<Bytes> exchanged_;
  std::int64_t calls_ = 0;
};

}  // namespace assay::bench
