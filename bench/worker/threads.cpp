#include "bench/worker/threads.h"

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>
#include <thread>

#include "bench/worker/python.h"

namespace assay::bench {
namespace {

using namespace std::chrono_literals;

// In processor time, so that a busy machine changes nothing. Intel's OpenMP spins for 0.2 s.
constexpr double kLongestSpinSeconds = 0.5;
constexpr std::chrono::milliseconds kLongestWait = 10s, kPause = 2ms;

// The processor time that a thread has used, if it is running or waiting for a core.
std::optional<double> seconds_if_running(pid_t thread) {
  std::string line;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), line);
  // The state follows the thread's name, which may hold anything. The times are ten fields on.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string field;
  if (!(fields >> field) || field != "R") return std::nullopt;
  for (int skipped = 0; skipped < 10; ++skipped) fields >> field;
  double user = 0, system = 0;
  fields >> user >> system;
  return (user + system) / static_cast<double>(sysconf(_SC_CLK_TCK));
}

// They work only while this thread waits for them, but OMP_WAIT_POLICY can make them spin for ever.
std::set<pid_t> aten_threads() {
  std::set<pid_t> threads;
  std::mutex mutex;
  in_parallel(at::get_num_threads(), 1, [&](std::int64_t, std::int64_t) {
    const std::scoped_lock lock(mutex);
    threads.insert(gettid());
  });
  return threads;
}

}  // namespace

// at::parallel_for is inline, and would need this program to be built with Torch's own OpenMP.
void in_parallel(std::int64_t count, std::int64_t grain,
                 const std::function<void(std::int64_t, std::int64_t)>& body) {
  using Body = std::decay_t<decltype(body)>;
  const auto call = [](std::int64_t begin, std::int64_t end, void* of) {
    (*static_cast<Body*>(of))(begin, end);
  };
  torch_parallel_for(0, count, grain, call, const_cast<Body*>(&body));
}

std::set<pid_t> all_threads() {
  std::set<pid_t> threads;
  std::error_code no_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task", no_proc)) {
    threads.insert(std::stoi(entry.path().filename()));
  }
  return threads;
}

ThreadWatch::ThreadWatch(bool thorough) : ignored_(all_threads()) {
  if (thorough) std::erase_if(ignored_, [](pid_t thread) { return !seconds_if_running(thread); });
}

bool ThreadWatch::settles() const {
  if (std::ranges::includes(ignored_, all_threads())) return true;
  // A Python thread that waits for the GIL would look idle.
  const py::gil_scoped_release release;
  const std::set<pid_t> pool = aten_threads();
  std::map<pid_t, double> first_seen;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (std::chrono::steady_clock::now() < deadline) {
    bool idle = true;
    for (const pid_t thread : all_threads()) {
      if (ignored_.contains(thread) || pool.contains(thread)) continue;
      const auto used = seconds_if_running(thread);
      if (!used) continue;
      if (*used - first_seen.emplace(thread, *used).first->second > kLongestSpinSeconds)
        return false;
      idle = false;
    }
    if (idle) break;
    std::this_thread::sleep_for(kPause);
  }
  return true;
}

}  // namespace assay::bench
