#include "tests/rehearsal/streams.h"

#include <array>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <string>

namespace assay::rehearsal {
namespace {

struct Queue {
  std::deque<std::function<void()>> waiting;
  int64_t done = 0;
};

struct Device {
  std::mutex mutex;
  std::array<Queue, kStreams> queues;
  std::string fault;

  void check() const {
    if (!fault.empty()) throw std::runtime_error("the device has faulted: " + fault);
  }
};

// Never destroyed: work may still hold tensors when the process ends.
Device& device() {
  static Device& one = *new Device;
  return one;
}

Mark end_of(const Queue& queue, int stream) {
  return {stream, queue.done + std::ssize(queue.waiting)};
}

}  // namespace

int& current_stream() {
  thread_local int stream = 0;
  return stream;
}

Counts& counts() {
  static Counts all;
  return all;
}

Mark enqueue(int stream, std::function<void()> work) {
  ++counts().launches;
  const std::scoped_lock lock(device().mutex);
  device().check();
  Queue& queue = device().queues.at(stream);
  queue.waiting.push_back(std::move(work));
  return end_of(queue, stream);
}

bool is_idle(int stream) {
  const std::scoped_lock lock(device().mutex);
  return device().queues.at(stream).waiting.empty();
}

Mark end_of(int stream) {
  const std::scoped_lock lock(device().mutex);
  return end_of(device().queues.at(stream), stream);
}

void run_to(Mark mark) {
  const std::scoped_lock lock(device().mutex);
  Queue& queue = device().queues.at(mark.stream);
  for (; queue.done < mark.count && device().fault.empty(); ++queue.done) {
    try {
      queue.waiting.front()();
    } catch (const std::exception& error) {
      device().fault = error.what();
    }
    queue.waiting.pop_front();
  }
  device().check();
}

}  // namespace assay::rehearsal
