#pragma once

#include <array>
#include <optional>
#include <vector>

#include "bench/protocol/socket.h"
#include "bench/supervise/process.h"

namespace assay::bench {

// A process that has done the slow imports and runs no case. Forking it gives a clean worker in a
// fraction of the time that a new one takes. assay_worker/fork_server.py is its side.
class ForkServer {
 public:
  // One that serves two builds leaves the library and the catalog to each worker.
  enum class Serves : std::uint8_t { kThisBuild, kTwoBuilds };
  explicit ForkServer(Serves serves);

  // Waits until it can fork. False for good once it has ended, as it does where a fork is unsound.
  bool ready();

  // After ready(): forks a lone worker if `ranks` is 0, and else that many ranks. They are orphans.
  std::vector<pid_t> fork(int ranks, const ProcessTree::Environment& environment);

 private:
  ForkServer(Serves serves, std::array<int, 2> sockets);
  std::optional<Json> ask(const Json& request);

  const Serves serves_;
  Connection connection_;
  ProcessTree process_;
};

}  // namespace assay::bench
