#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

// Streams that run as late as CUDA allows: work waits in its queue until something waits for it.
namespace assay::rehearsal {

inline constexpr int kStreams = 32;  // 0 is the default stream.

// Stands for all the work that a stream had been given at some moment.
struct Mark {
  int stream = 0;
  int64_t count = 0;
};

// The calling thread's.
int& current_stream();

// If `work` throws, the device is spoilt: every later call here throws too, as after a GPU's fault.
Mark enqueue(int stream, std::function<void()> work);

// All the work that was ever queued, and the times that a GPU's host would have waited.
struct Counts {
  std::atomic<int64_t> launches = 0, waits = 0;
};
Counts& counts();

bool is_idle(int stream);
Mark end_of(int stream);
void run_to(Mark mark);

}  // namespace assay::rehearsal
