#include "bench/supervise/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>

#include "bench/report/terminal.h"

namespace assay::bench {

void Progress::show(const std::string& text) {
  winsize size{};
  if (text == shown_ || ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0) return;
  shown_ = text;
  const std::size_t width = size.ws_col > 1 ? size.ws_col - 1 : 79;
  std::fprintf(stderr, "\r\033[K%s", printable(text).substr(0, width).c_str());
}

}  // namespace assay::bench
