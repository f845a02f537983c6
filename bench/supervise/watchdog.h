#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/protocol/events.h"

namespace assay::bench {

// A crash or a hang, and the step that it happened in.
struct Fault {
  Problem problem;  // None if nobody is to blame: the deadline has passed.
  int rank = 0;
  std::string task;  // Empty while the ranks were starting.
  std::string row;   // Empty in a step of the harness's own.
};

// Follows each rank's events, and finds the rank to blame. Times are seconds on any one clock.
class Watchdog {
 public:
  // Importing libraries, downloading a model and building inputs may take at least this long.
  static constexpr double kPreparationSeconds = 900;

  Watchdog(int ranks, double timeout, double now);

  void heard(int rank, const event::Event& event, double now);
  void lost(int rank);
  bool has_lost(int rank) const { return ranks_.at(rank).lost; }
  // After a time in which the ranks were stopped.
  void restart(double now);

  bool finished() const;
  std::optional<Fault> fault(double now) const;

  // A fault in the rank's present step.
  Fault blame(int rank, Kind kind, const std::string& what) const;

 private:
  struct Rank {
    std::string task, row, error;
    std::int64_t steps = 0, collectives = 0;
    bool waiting = false, finished = false, lost = false, loading = false;
    double begun = 0;
    std::optional<double> limit, last_heard;
  };

  std::vector<Rank> ranks_;
  double timeout_;
};

}  // namespace assay::bench
