#pragma once

#include <optional>
#include <string>

#include "bench/report/report.h"

namespace assay::bench::gate {

// How the reports differ in device, size or workload, if they do. What either one does not say is
// no difference.
std::optional<std::string> incomparable(const Report& report, const Report& baseline);

// Says that their times were measured in different ways.
std::string unlike_methods(const Report& report, const Report& baseline);

// Whether both ran one library, as far as they say.
bool have_one_build(const Report& a, const Report& b);

// How two rows with one id differ in their work, if they do.
std::optional<std::string> incomparable(const Row& row, const Row& baseline);
std::optional<std::string> incomparable(const Measurement& row, const Measurement& baseline);

}  // namespace assay::bench::gate
