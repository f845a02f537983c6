#pragma once

#include <string>
#include <vector>

#include "bench/render/runs.h"

// What every format says first. These sentences hold no text from a report, so they need no
// quoting.
namespace assay::bench::render {

// "Passed", "Failed" or "Cannot judge".
std::string headline(const gate::Verdict& verdict);

// How many checks ended how.
std::string check_totals(const Report& report);

// That, and how the rows compare with the baseline.
std::vector<std::string> totals(const Runs& runs);

// "failed", "cannot judge" or "waived".
std::string standing_of(const gate::Finding& finding);

// What the run as a whole did not cover, such as a GPU.
std::vector<std::string> gaps(const Report& report);

// Those, and a sentence for each reason of a skip. These do hold text from the report.
std::vector<std::string> never_checked(const Report& report);

// The checks that were skipped for one reason.
struct Skips {
  std::string reason;
  std::size_t count = 0;
  std::vector<std::string> utilities;
};

// The commonest reason first.
std::vector<Skips> skips_by_reason(const Report& report);

// Those with checks, none of which ran for assay's own contenders.
std::vector<std::string> unchecked_utilities(const Report& report);

}  // namespace assay::bench::render
