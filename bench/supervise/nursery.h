#pragma once

#include <array>
#include <optional>
#include <vector>

#include "bench/supervise/process.h"
#include "bench/supervise/socket.h"

namespace assay::bench {

// The argument that makes a worker a nursery. The descriptor of its socket follows.
inline constexpr char kNurseryFlag[] = "--nursery";

// A process that has imported Torch and the catalog and runs no case. Forking it gives a clean
// worker in a fraction of the time that a new one takes. bench/assay_catalog/nursery.py is its
// side.
class Nursery {
 public:
  Nursery();

  // Waits until it can fork. False for good once it has ended, as it does where a fork is unsound.
  bool ready();

  // After ready(): forks a lone worker if `ranks` is 0, and else that many ranks. They are orphans.
  std::vector<pid_t> fork(int ranks, const ProcessTree::Environment& environment);

 private:
  explicit Nursery(std::array<int, 2> sockets);
  std::optional<Json> ask(const Json& request);

  Connection connection_;
  ProcessTree process_;
};

}  // namespace assay::bench
