#pragma once

#include <optional>
#include <vector>

#include "bench/report/report.h"
#include "bench/report/statistics.h"

// Who is faster at one piece of work. A candidate was timed in another process and at another
// moment than the rest, so it is compared through its anchor: `tuned`, timed beside it.
namespace assay::bench {

// Times that may differ by less than this share are a tie, however steady they are.
inline constexpr double kTieMargin = 0.02;

struct Standing {
  const Measurement* measurement;
  double seconds = 0;                // For a candidate, scaled by `tuned` over its anchor.
  std::optional<Interval> of_tuned;  // This time over that of `tuned`, with 95% confidence.
  int place = 0;                     // From 1, or 0 if there were too few rounds to tell.
  bool tie = false;                  // Another is neither clearly faster nor clearly slower.
};

// The measurements of one piece of work, by place and then by time. A place comes after those of
// all who are clearly faster, and only after those.
std::vector<Standing> ranking(const std::vector<const Measurement*>& field);

}  // namespace assay::bench
