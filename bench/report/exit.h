#pragma once

#include <stdexcept>

namespace assay::bench {

enum ExitCode { kPassed = 0, kFailed = 1, kBadInput = 2, kCannotJudge = 3 };

// Bad usage or unreadable input. The program prints the message and exits with kBadInput.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace assay::bench
