#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "bench/protocol/clock.h"

namespace assay::bench {

// Child processes and all their descendants. None of them outlives this object, or this program.
class ProcessTree {
 public:
  // Changes to the environment: an empty optional removes the variable.
  using Environment = std::map<std::string, std::optional<std::string>>;

  // A child's standard output goes to standard error, which keeps ours for results.
  // There is one child for each environment.
  ProcessTree(const std::vector<std::string>& command,
              const std::vector<Environment>& environments);
  // For processes that another starts and then orphans. `start` returns their ids.
  explicit ProcessTree(const std::function<std::vector<pid_t>()>& start);
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;
  ~ProcessTree() { stop(); }

  // Whether all that were started are still running.
  bool running();

  // Stops every thread of those that were started, even one that would spin while it waits.
  void pause() const;
  void resume() const;

  // Kills whatever is left, and waits for it.
  void stop();

  // How a process of this tree ended, such as "Segmentation fault", if that could be seen.
  std::optional<std::string> ending(pid_t process) const;
  // The same for the first of those started that has ended.
  std::optional<std::string> first_ending() const;

 private:
  // Children that this program had already, such as the `tee` of a shell that ran it.
  std::set<pid_t> spared_;
  std::vector<pid_t> started_;
  std::map<pid_t, int> statuses_;
};

// Thrown, after watch_for_interrupts(), to unwind when SIGINT, SIGTERM or SIGHUP arrives.
struct Interrupted {
  int signal;
};

void watch_for_interrupts();
void throw_if_interrupted();

// The resident memory of a process, or 0 if it has ended.
std::int64_t resident_bytes(pid_t process);
// What is free now, within a container's limit.
std::int64_t available_bytes();

// Replaces this program, or says why it cannot and exits.
[[noreturn]] void execute(const std::vector<std::string>& command,
                          const ProcessTree::Environment& environment);

}  // namespace assay::bench
