#include "bench/protocol/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <system_error>

namespace assay::bench {
namespace {

int checked(int result, const std::string& action) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "cannot " + action);
  return result;
}

int new_socket() {
  const int descriptor = checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket");
  // A step's first event must be on its way before the step can crash. Accepted sockets inherit it.
  const int on = 1;
  setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return descriptor;
}

}  // namespace

Connection::Connection(const std::string& host, const std::string& port)
    : Connection(new_socket()) {
  const addrinfo wanted{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &wanted, &found)) {
    throw std::runtime_error("cannot resolve " + host + ": " + gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  checked(connect(descriptor_, found->ai_addr, found->ai_addrlen), "reach " + host + ":" + port);
}

Connection::~Connection() { close(descriptor_); }

bool Connection::send(const Json& message) const {
  const std::string line = to_text(message) + '\n';
  for (std::size_t sent = 0; sent < line.size();) {
    const ssize_t count = ::send(descriptor_, &line[sent], line.size() - sent, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) sent += count;
  }
  return true;
}

bool Connection::receive() {
  char block[1 << 16];
  const ssize_t count = recv(descriptor_, block, sizeof block, 0);
  if (count <= 0) return count < 0 && errno == EINTR;
  pending_.append(block, count);
  return pending_.size() <= kMaxJsonBytes;
}

std::optional<Json> Connection::next() {
  const std::size_t end = pending_.find('\n');
  if (end == std::string::npos) return std::nullopt;
  Json message = Json::parse(pending_.substr(0, end), nullptr, /*allow_exceptions=*/false);
  pending_.erase(0, end + 1);
  return std::make_optional<Json>(std::move(message));
}

Listener::Listener(bool beyond_this_machine) : socket_(new_socket()) {
  sockaddr_in address{.sin_family = AF_INET};
  address.sin_addr.s_addr = htonl(beyond_this_machine ? INADDR_ANY : INADDR_LOOPBACK);
  checked(bind(descriptor(), reinterpret_cast<sockaddr*>(&address), sizeof address), "bind a port");
  checked(listen(descriptor(), SOMAXCONN), "listen");
}

int Listener::port() const {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  checked(getsockname(descriptor(), reinterpret_cast<sockaddr*>(&address), &size), "name a port");
  return ntohs(address.sin_port);
}

int Listener::accept() const {
  return checked(accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC), "accept a worker");
}

}  // namespace assay::bench
