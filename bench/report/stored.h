#pragma once

#include <filesystem>

#include "bench/report/report.h"

namespace assay::bench {

// Reads a report that anyone may have written or edited. Only the keys that the schema requires
// need be there, and `environment` may be empty. Throws InputError with the place and the cause.
Report read_report(const std::filesystem::path& path);

}  // namespace assay::bench
