#pragma once

#include "bench/report/report.h"

namespace assay::bench {

// How fast the processor is around the calls of one round. On a shared machine that changes by tens
// of percent within a second, for separate reasons, so each reason has a fixed job of its own.
// docs/measurement.md lists them.
//
// Reports compare through these figures: a change to a job needs a new name for it.
class PaceWatch {
 public:
  void before_call();
  // `flush_seconds` is 0 if the caches were not flushed.
  void after_call(double flush_seconds);

  // Appends the median of each job, in nanoseconds, to the earlier rounds.
  void add_round_to(Paces& paces) const;

 private:
  double caller_before_ = 0, slowest_before_ = 0;
  Paces calls_;
};

// Idles for long enough that the threads sleep. A virtual machine's host then seats them afresh, so
// that a run meets several placements, where one could otherwise last from start to end.
void give_up_the_cores();

}  // namespace assay::bench
