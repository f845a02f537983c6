#include "bench/supervise/fork_server.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>

#include "bench/protocol/installation.h"
#include "bench/supervise/workers.h"

namespace assay::bench {
namespace {

// Ours, and the one that the server inherits.
std::array<int, 2> socket_pair() {
  std::array<int, 2> sockets{};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot open a socket");
  }
  fcntl(sockets[0], F_SETFD, FD_CLOEXEC);
  return sockets;
}

}  // namespace

ForkServer::ForkServer(Serves serves) : ForkServer(serves, socket_pair()) {}

ForkServer::ForkServer(Serves serves, std::array<int, 2> sockets)
    : serves_(serves),
      connection_(sockets[0]),
      process_(installation::worker({kForkServerFlag, std::to_string(sockets[1])}),
               {for_new_program(worker_environment(/*of_users_torchrun=*/false))}) {
  close(sockets[1]);
}

bool ForkServer::ready() {
  return ask({{"do", "prepare"}, {"library", serves_ == Serves::kThisBuild}}).has_value();
}

std::vector<pid_t> ForkServer::fork(int ranks, const ProcessTree::Environment& environment) {
  const auto pids = ask({{"do", "fork"}, {"ranks", ranks}, {"environment", environment}});
  if (!pids) throw std::runtime_error("cannot fork a worker");
  return pids->get<std::vector<pid_t>>();
}

std::optional<Json> ForkServer::ask(const Json& request) {
  if (!connection_.send(request)) return std::nullopt;
  for (const double deadline = now() + Watchdog::kPreparationSeconds; now() < deadline;) {
    throw_if_interrupted();
    pollfd socket{connection_.descriptor(), POLLIN, 0};
    if (poll(&socket, 1, 100) > 0 && !connection_.receive()) return std::nullopt;
    if (auto answer = connection_.next()) return answer;
  }
  throw std::runtime_error("a worker hung while it imported Torch and the catalog");
}

}  // namespace assay::bench
