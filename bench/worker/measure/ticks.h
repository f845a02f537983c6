#pragma once

#include <cmath>

namespace assay::bench {

// The first moment from `time` on at which a call of `seconds` meets no tick of the scheduler, nor
// the kernel threads that one wakes. Ticks come at the multiples of `period`. A call that cannot
// fit between two starts at once.
inline double start_between_ticks(double time, double seconds, double period) {
  constexpr double kAfterTick = 250e-6;
  const double phase = std::fmod(time, period);
  const bool fits_now = phase >= kAfterTick && phase + seconds < period;
  if (fits_now || kAfterTick + seconds >= period) return time;
  return time - phase + kAfterTick + (phase < kAfterTick ? 0 : period);
}

}  // namespace assay::bench
