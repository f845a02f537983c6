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

  // Starts a step that the supervisor will time.
  void begin(const event::Begun& step) const { channel_->begin(step, counter()); }
  // How many this rank has entered, but for the harness's own.
  std::int64_t collectives() const { return counter()(); }

  // Each of these waits for all ranks.
  double max(double value) const;
  bool any(bool value) const { return max(value ? 1 : 0) > 0; }
  void barrier() const { max(0); }
  py::list gather(const py::object& value) const;

 private:
  // It counts in the groups that there are now, and needs no GIL.
  std::function<std::int64_t()> counter() const;

  int rank_ = 0, world_ = 1;
  py::object store_, control_;
  Channel* channel_;
};

}  // namespace assay::bench
