#pragma once

#include <string>

#include "bench/report/report.h"

// Which failures are alike, and which to read first.
namespace assay::bench {

// The reason without its positions, numbers and dtypes. Equal kinds suggest the same mistake.
std::string failure_kind(const std::string& reason);

// Whether the supervisor ended the contender, at the timeout or the memory cap.
bool was_stopped(const Check& check);

// An order of checks, with failures first. A wrong result in one process says the most, and an
// exception that was not raised the least. Ties keep the catalog's order, simple cases first.
bool tells_more(const Check& a, const Check& b);

// The failures for a terminal, each with its command. A candidate gets one of each kind.
std::string failures_text(const Report& report);

}  // namespace assay::bench
