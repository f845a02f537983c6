#pragma once

#include <array>
#include <optional>
#include <vector>

#include "bench/protocol/socket.h"
#include "bench/supervise/process.h"

namespace assay::bench {

// A process that has imported Torch and the catalog and runs no case. Forking it gives a clean
// worker in a fraction of the time that a new one takes. assay_worker/fork_server.py is its side.
class ForkServer {
 public:
  ForkServer();

  // Waits until it can fork. False for good once it has ended, as it does where a fork is unsound.
  bool ready();

  // After ready(): forks a lone worker if `ranks` is 0, and else that many ranks. They are orphans.
  std::vector<pid_t> fork(int ranks, const ProcessTree::Environment& environment);

 private:
  explicit ForkServer(std::array<int, 2> sockets);
  std::optional<Json> ask(const Json& request);

  Connection connection_;
  ProcessTree process_;
};

}  // namespace assay::bench
