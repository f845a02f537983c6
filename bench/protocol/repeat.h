#pragma once

#include <string>

#include "bench/protocol/options.h"
#include "bench/report/report.h"

namespace assay::bench {

// One word for a POSIX shell, whatever the text holds.
std::string shell_word(const std::string& text);

// A shell command that runs the row's case again, with the same options. With `whole_utility` it
// runs all their cases of that utility, for a failure that needs those before it.
std::string repeat_command(const Options& asked, const Row& row, bool whole_utility = false);

}  // namespace assay::bench
