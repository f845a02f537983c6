// `assay render`: reports and their verdict, for people and for CI.
#pragma once

#include <string>
#include <vector>

#include "bench/report/exit.h"

namespace assay::bench::render {

struct Request {
  std::vector<std::string> reports;
  std::string format;  ///< One of formats().
  std::string out;
  std::string baseline;  ///< Empty: nothing is compared.
  std::string policy;    ///< Empty: the default policy.
};

std::vector<std::string> formats();

/// Succeeds once `out` is written, whatever the verdict. Bad input throws InputError and leaves
/// `out` as it was.
ExitCode render_command(const Request& request);

}  // namespace assay::bench::render
