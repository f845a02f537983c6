#pragma once

#include "bench/report/report.h"

namespace assay::bench {

// Adds what one more process found. A row gets its worst check and the rounds of every process, and
// keeps the first one's memory and counters. A timed row that this process did not time loses its
// time, and one that it did not check fails, unless the deadline had stopped the process.
void pool(Report& report, const Report& later);

}  // namespace assay::bench
