#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "bench/report/text.h"

namespace assay::bench {

// One line on standard error that is rewritten in place. Silent unless that is a terminal.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { show(""); }

  void show(const std::string& text) {
    winsize size{};
    if (text == shown_ || ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0) return;
    shown_ = text;
    const int width = size.ws_col > 1 ? size.ws_col - 1 : 79;
    std::fprintf(stderr, "\r\033[K%.*s", width, printable(text).c_str());
  }

 private:
  std::string shown_;
};

}  // namespace assay::bench
