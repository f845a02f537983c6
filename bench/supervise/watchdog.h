#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/report/json.h"

namespace assay::bench {

// A crash or a hang, and the step that it happened in.
struct Fault {
  bool hang = false;
  int rank = 0;
  std::string task;  // Empty while the ranks were starting.
  std::string row;   // Empty in a step of the harness's own.
  std::string reason;
  bool loading = false;  // A candidate was being imported.
  bool stopped = false;  // Nobody is to blame: the supervisor wanted no more.
};

// Follows each rank's events, and finds the rank to blame. Times are seconds on any one clock.
class Watchdog {
 public:
  // Importing libraries, downloading a model and building inputs may take at least this long.
  static constexpr double kPreparationSeconds = 900;

  Watchdog(int ranks, double timeout, double now);

  void heard(int rank, const Json& event, double now);
  void lost(int rank);

  bool finished() const;
  std::optional<Fault> fault(double now) const;

  // A fault in the rank's present step. With `hang`, its process has not ended by itself.
  Fault blame(int rank, bool hang, const std::string& what) const;

 private:
  struct Rank {
    std::string task, row, error;
    std::int64_t steps = 0, collectives = 0;
    bool waiting = false, finished = false, lost = false, loading = false;
    double deadline = 0, limit = 0;
    std::optional<double> last_heard;
  };

  std::vector<Rank> ranks_;
  double timeout_;
};

}  // namespace assay::bench
