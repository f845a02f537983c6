#include "bench/protocol/installation.h"

#include <cstdlib>

namespace assay::bench::installation {
namespace {

namespace fs = std::filesystem;

const fs::path& package() {
  static const fs::path found = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  return found;
}

}  // namespace

fs::path site() { return package().parent_path(); }

std::vector<std::string> worker(const std::vector<std::string>& arguments) {
  std::vector<std::string> command{python(), "-P", site() / "assay_worker" / "__main__.py"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

std::map<std::string, std::string> worker_variables() {
  // A path in LD_PRELOAD could not have a space.
  std::map<std::string, std::string> variables{{"LD_PRELOAD", "libassay_preload.so"},
                                               {"LD_LIBRARY_PATH", package() / "bin"}};
  for (auto& [name, value] : variables) {
    if (const char* own = std::getenv(name.c_str()); own && *own) value += std::string(":") + own;
  }
  return variables;
}

fs::path python() {
  const char* chosen = std::getenv("ASSAY_PYTHON");
  return chosen && fs::path(chosen).has_parent_path() ? fs::absolute(chosen) : ASSAY_BUILD_PYTHON;
}

}  // namespace assay::bench::installation
