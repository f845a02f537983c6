#pragma once

#include <optional>
#include <string>

#include "bench/report/report.h"

namespace assay::bench::gate {

// How the reports differ in device, size or workload, if they do. What either one does not say is
// no difference.
std::optional<std::string> incomparable(const Report& report, const Report& baseline);

// The same for two rows with one id.
std::optional<std::string> incomparable(const Row& row, const Row& baseline);
std::optional<std::string> incomparable(const Measurement& row, const Measurement& baseline);

}  // namespace assay::bench::gate
