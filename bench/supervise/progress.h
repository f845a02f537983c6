#pragma once

#include <string>

namespace assay::bench {

// One line on standard error that is rewritten in place. Silent unless that is a terminal.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { show(""); }

  void show(const std::string& text);

 private:
  std::string shown_;
};

}  // namespace assay::bench
