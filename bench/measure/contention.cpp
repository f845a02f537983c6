#include "bench/measure/contention.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace assay::bench {
namespace {

double seconds_waited() {
  double total = 0;
  std::error_code ignored;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    double running = 0, waiting = 0;  // In nanoseconds. A thread that has ended leaves them at 0.
    std::ifstream(thread.path() / "schedstat") >> running >> waiting;
    total += waiting * 1e-9;
  }
  return total;
}

}  // namespace

ContentionWatch::ContentionWatch()
    : waited_before_(seconds_waited()), start_(std::chrono::steady_clock::now()) {}

double ContentionWatch::share() const {
  const std::chrono::duration<double> passed = std::chrono::steady_clock::now() - start_;
  return std::clamp((seconds_waited() - waited_before_) / passed.count(), 0.0, 1.0);
}

}  // namespace assay::bench
