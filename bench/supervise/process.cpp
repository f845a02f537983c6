#include "bench/supervise/process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <limits>
#include <system_error>

namespace assay::bench {
namespace {

volatile std::sig_atomic_t interrupt = 0;

std::set<pid_t> children_but(const std::set<pid_t>& spared) {
  std::set<pid_t> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    std::string stat;  // "PID (NAME) STATE PARENT ...", where the name may hold anything.
    try {
      std::getline(std::ifstream(entry.path() / "stat"), stat, '\0');
    } catch (const std::ios::failure&) {  // It ended while being read.
      continue;
    }
    const std::size_t name_end = stat.rfind(')');
    if (name_end != std::string::npos && std::stoi(stat.substr(name_end + 4)) == getpid()) {
      if (const pid_t child = std::stoi(stat); !spared.contains(child)) found.insert(child);
    }
  }
  return found;
}

[[noreturn]] void become(const std::vector<std::string>& command,
                         const ProcessTree::Environment& environment) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setsid();  // Ctrl-C reaches the supervisor alone, which then ends the rest in good order.
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  execute(command, environment);
}

}  // namespace

void execute(const std::vector<std::string>& command, const ProcessTree::Environment& environment) {
  for (const auto& [name, value] : environment) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  execv(argv[0], argv.data());
  std::perror(argv[0]);
  _exit(127);
}

ProcessTree::ProcessTree(const std::vector<std::string>& command,
                         const std::vector<Environment>& environments)
    : ProcessTree([] { return std::vector<pid_t>(); }) {
  for (const Environment& environment : environments) {
    const pid_t child = fork();
    if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a worker");
    if (child == 0) become(command, environment);
    started_.push_back(child);
  }
}

ProcessTree::ProcessTree(const std::function<std::vector<pid_t>()>& start)
    : spared_(children_but({})) {
  // Orphans become our children, so stop() finds even those that started a session of their own.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  started_ = start();
}

bool ProcessTree::running() {
  for (const pid_t child : started_) {
    if (int status = 0; waitpid(child, &status, WNOHANG) == child) statuses_[child] = status;
  }
  return !first_ending();
}

void ProcessTree::pause() const {
  for (const pid_t child : started_) killpg(child, SIGSTOP);
  // Until the thread that takes the signal has had a core, the others run on.
  siginfo_t state{};
  for (const pid_t child : started_) waitid(P_PID, child, &state, WSTOPPED | WEXITED | WNOWAIT);
}

void ProcessTree::resume() const {
  for (const pid_t child : started_) killpg(child, SIGCONT);
}

void ProcessTree::stop() {
  for (auto left = children_but(spared_); !left.empty(); left = children_but(spared_)) {
    for (const pid_t process : left) kill(process, SIGKILL);
    for (const pid_t process : left) {
      if (int status = 0; waitpid(process, &status, 0) == process) statuses_[process] = status;
    }
  }
}

std::optional<std::string> ProcessTree::ending(pid_t process) const {
  const auto found = statuses_.find(process);
  if (found == statuses_.end()) return std::nullopt;
  const int status = found->second;
  return WIFSIGNALED(status) ? std::string(strsignal(WTERMSIG(status)))
                             : fmt::format("exit code {}", WEXITSTATUS(status));
}

std::optional<std::string> ProcessTree::first_ending() const {
  for (const pid_t child : started_) {
    if (auto found = ending(child)) return found;
  }
  return std::nullopt;
}

void watch_for_interrupts() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    const auto before = std::signal(signal, [](int received) { interrupt = received; });
    if (signal == SIGHUP && before == SIG_IGN) std::signal(signal, SIG_IGN);  // Under nohup.
  }
}

void throw_if_interrupted() {
  if (interrupt != 0) throw Interrupted{interrupt};
}

std::int64_t available_bytes() {
  std::int64_t bytes = std::numeric_limits<std::int64_t>::max();
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (std::int64_t kib = 0; word == "MemAvailable:" && meminfo >> kib) bytes = kib * 1024;
  }
  // A container's limit, under either version of control groups. "max" is no number, and no limit.
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (std::int64_t limit = 0; std::ifstream(file) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

std::int64_t resident_bytes(pid_t process) {
  std::int64_t mapped = 0, resident = 0;
  std::ifstream(fmt::format("/proc/{}/statm", process)) >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

}  // namespace assay::bench
