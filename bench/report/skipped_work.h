#pragma once

#include "bench/report/report.h"

namespace assay::bench {

// A result cached on part of the input passes every check, but shows in its time. This fails each
// candidate's row that took under half its floor, and drops that time.
void fail_skipped_work(Report& report);

}  // namespace assay::bench
