#pragma once

#include <optional>
#include <string>

#include "bench/report/json.h"

namespace assay::bench {

// A TCP connection that carries one JSON value a line.
class Connection {
 public:
  explicit Connection(int descriptor) : descriptor_(descriptor) {}
  Connection(const std::string& host, const std::string& port);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  int descriptor() const { return descriptor_; }

  // False if the other side has gone.
  bool send(const Json& message) const;

  // Waits for more bytes. False if the other side has gone.
  bool receive();

  // The next message that has arrived whole. A line that is not JSON gives a discarded value.
  std::optional<Json> next();

 private:
  int descriptor_ = -1;
  std::string pending_;
};

// Listens on a port that the system picks, so that two runs never collide.
class Listener {
 public:
  explicit Listener(bool beyond_this_machine);

  int descriptor() const { return socket_.descriptor(); }
  int port() const;
  int accept() const;

 private:
  Connection socket_;
};

}  // namespace assay::bench
