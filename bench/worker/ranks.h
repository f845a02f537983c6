#pragma once

#include <string>

#include "bench/worker/channel.h"
#include "bench/worker/python.h"

namespace assay::bench {

// This worker among the others. The harness agrees on things over a Gloo group of its own, so its
// collectives never mix with a contender's. A lone worker has no process group at all.
class Ranks {
 public:
  // Meets the other ranks if `grouped`, and then the supervisor.
  explicit Ranks(bool grouped);

  // Makes the default process group, which the cases use.
  void form_group(const std::string& backend);

  Channel& channel() const { return *channel_; }
  int rank() const { return rank_; }
  int world() const { return world_; }

  // Starts a step that the supervisor will time. An empty `row` is a step of the harness's own.
  void begin(const std::string& task, const std::string& row, double limit) const;

  // Each of these waits for all ranks.
  double max(double value) const;
  bool any(bool value) const { return max(value ? 1 : 0) > 0; }
  void barrier() const { max(0); }
  py::list gather(const py::object& value) const;

 private:
  int rank_ = 0, world_ = 1;
  py::object store_, control_;
  Channel* channel_;
};

}  // namespace assay::bench
