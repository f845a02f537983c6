#include "bench/worker/channel.h"

#include <unistd.h>

#include <chrono>
#include <sstream>
#include <thread>

#include "bench/report/exit.h"
#include "bench/worker/heap.h"

namespace assay::bench {

Channel& Channel::open(const std::string& address, int rank) {
  std::string host, port, token;
  std::istringstream(address) >> host >> port >> token;
  static Channel& channel = *new Channel(host, port);
  channel.send(event::Hello{rank, getpid(), token});
  channel.job_ = event::decode_job(channel.receive());
  std::thread([] { channel.beat(); }).detach();
  return channel;
}

void Channel::send(const event::Event& event) {
  const std::lock_guard lock(mutex_);
  if (!connection_.send(event::encode(event))) std::_Exit(kFailed);
}

Json Channel::receive() {
  while (true) {
    if (const std::optional<Json> message = connection_.next()) return *message;
    if (!connection_.receive()) std::_Exit(kFailed);
  }
}

void Channel::begin(const event::Begun& step, std::function<std::int64_t()> collectives) {
  const std::lock_guard lock(mutex_);
  collectives_ = std::move(collectives);
  collectives_before_ = collectives_();
  send(step);
}

void Channel::beat() {
  HeapWatch::ignore_this_thread();
  while (true) {
    std::this_thread::sleep_for(std::chrono::milliseconds(400));
    const std::lock_guard lock(mutex_);
    send(event::Beat{collectives_() - collectives_before_, waiting});
  }
}

}  // namespace assay::bench
