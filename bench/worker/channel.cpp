#include "bench/worker/channel.h"

#include <unistd.h>

#include <chrono>
#include <sstream>
#include <thread>

#include "bench/cli/exit.h"
#include "bench/measure/heap.h"

namespace assay::bench {

Channel& Channel::open(const std::string& address, int rank) {
  std::string host, port, token;
  std::istringstream(address) >> host >> port >> token;
  static Channel& channel = *new Channel(host, port);
  channel.send("hello", {{"rank", rank}, {"pid", getpid()}, {"token", token}});
  std::optional<Json> job;
  while (!(job = channel.connection_.next())) {
    if (!channel.connection_.receive()) throw InputError("the supervisor sent no job");
  }
  channel.job_ = *job;
  std::thread([] { channel.beat(); }).detach();
  return channel;
}

void Channel::send(const char* kind, Json event) {
  event["event"] = kind;
  const std::lock_guard lock(mutex_);
  if (!connection_.send(event)) std::_Exit(kFailed);
}

void Channel::begin(const std::string& task, const std::string& row, double limit,
                    std::function<std::int64_t()> collectives) {
  const std::lock_guard lock(mutex_);
  collectives_ = std::move(collectives);
  collectives_before_ = collectives_();
  send("begin", {{"task", task}, {"row", row}, {"limit", limit}});
}

void Channel::beat() {
  HeapWatch::ignore_this_thread();
  while (true) {
    std::this_thread::sleep_for(std::chrono::milliseconds(400));
    const std::lock_guard lock(mutex_);
    send("beat",
         {{"collectives", collectives_() - collectives_before_}, {"waiting", waiting.load()}});
  }
}

}  // namespace assay::bench
