#pragma once

#include <vector>

#include "bench/worker/verify/inputs.h"

namespace assay::bench {

// A workload's arguments, with rows that no contender has seen in any call before. So a cache keyed
// on their content saves no time, and one keyed on anything else gives a wrong last result.
class TimedInputs : public Inputs {
 public:
  static constexpr int kLastVariant = 2;

  TimedInputs(const Worker& worker, const Task& task);

  // Resets the workload, and moves its tensors to other addresses. They get the first values but
  // for a few columns, others each time, or else the last values. Returns the bytes that it moved.
  std::vector<at::Tensor> renew(bool last);

 private:
  using Pairs = std::vector<std::pair<at::Tensor, at::Tensor>>;

  void change_every_row();

  const Case& spec_;
  Pairs whole_;    // Each storage, and the last values for it.
  Pairs changed_;  // What differs from the first values, and those.
  std::int64_t calls_ = 0;
};

}  // namespace assay::bench
