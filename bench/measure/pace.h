#pragma once

#include <cstdint>
#include <vector>

#include "bench/report/report.h"

namespace assay::bench {

// How fast the processor is around the calls of one round. On a shared machine that changes by tens
// of percent within a second, for separate reasons, so each reason has a fixed job of its own.
// docs/measurement.md lists them.
//
// Reports compare through these figures: a change to a job needs a new name for it.
class PaceWatch {
 public:
  // Only for a call whose caches are flushed.
  void before_flush();
  void before_call();
  void after_call();

  // Appends the median of each job, in nanoseconds, to the earlier rounds.
  void add_round_to(Paces& paces) const;

 private:
  double caller_before_ = 0, slowest_before_ = 0;
  std::vector<std::uint64_t> flushed_;
  Paces calls_;
};

// Idles for long enough that the threads sleep. A virtual machine's host then seats them afresh, so
// that a run meets several placements, where one could otherwise last from start to end.
void give_up_the_cores();

}  // namespace assay::bench
