#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

#include "bench/protocol/events.h"
#include "bench/protocol/socket.h"

namespace assay::bench {

// A worker's line to the supervisor. A thread that needs no GIL sends heartbeats on it, and ends
// the process if the supervisor has gone. It lives as long as the process does.
class Channel {
 public:
  static Channel& open(const std::string& address, int rank);

  const Job& job() const { return job_; }

  void send(const event::Event& event);
  // Sleeps until the supervisor says more.
  Json receive();

  // Starts a step. `collectives` counts those that this rank has entered, on any thread.
  void begin(const event::Begun& step, std::function<std::int64_t()> collectives);

  // Whether this rank is waiting for the others between calls.
  std::atomic<bool> waiting = false;

 private:
  Channel(const std::string& host, const std::string& port) : connection_(host, port) {}
  void beat();

  Connection connection_;
  Job job_;
  std::recursive_mutex mutex_;
  std::function<std::int64_t()> collectives_ = [] { return 0; };
  std::int64_t collectives_before_ = 0;
};

}  // namespace assay::bench
