#include "bench/measure/contention.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

#include "bench/verify/threads.h"

namespace assay::bench {
namespace {

double seconds_waited() {
  double total = 0;
  for (const pid_t thread : all_threads()) {
    double running = 0, waiting = 0;  // In nanoseconds. A thread that has ended leaves them at 0.
    std::ifstream("/proc/self/task/" + std::to_string(thread) + "/schedstat") >> running >> waiting;
    total += waiting * 1e-9;
  }
  return total;
}

// In clock ticks: how long a virtual machine's host has kept a core from it.
double ticks_stolen(int core) {
  std::ifstream totals("/proc/stat");
  for (std::string word; totals >> word && word != "cpu" + std::to_string(core);) {
  }
  double ticks = 0;
  for (int column = 1; column <= 8; ++column) totals >> ticks;
  return ticks;
}

}  // namespace

ContentionWatch::ContentionWatch()
    : core_(sched_getcpu()),
      waited_before_(seconds_waited()),
      stolen_before_(ticks_stolen(core_)),
      start_(std::chrono::steady_clock::now()) {}

double ContentionWatch::share() const {
  const std::chrono::duration<double> passed = std::chrono::steady_clock::now() - start_;
  // One tick can be all rounding.
  const double stolen =
      std::max(0.0, ticks_stolen(core_) - stolen_before_ - 1) / sysconf(_SC_CLK_TCK);
  return std::clamp((seconds_waited() - waited_before_ + stolen) / passed.count(), 0.0, 1.0);
}

}  // namespace assay::bench
