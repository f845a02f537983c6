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

fs::path worker() { return package() / "bin" / "assay-worker"; }

fs::path python() {
  const char* chosen = std::getenv("ASSAY_PYTHON");
  return chosen && fs::path(chosen).has_parent_path() ? fs::absolute(chosen) : ASSAY_BUILD_PYTHON;
}

}  // namespace assay::bench::installation
