#pragma once

#include <vector>

#include "bench/statistics/times.h"

namespace assay::bench {

// Times that may differ by less than this share are a tie, however steady they are.
inline constexpr double kTieMargin = 0.02;

struct Standing {
  const Measurement* measurement;
  int place = 0;     // From 1. 0 for a near miss, or with too few rounds to tell.
  bool tie = false;  // Another is neither clearly faster nor clearly slower.
};

// The measurements of one piece of work, by place and then by time. A place comes after those of
// all who are clearly faster, and only after those. Near misses come last.
std::vector<Standing> ranking(const std::vector<const Measurement*>& field, const Index& report);

}  // namespace assay::bench
