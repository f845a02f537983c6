#pragma once

#include <array>
#include <cstdint>

#include "bench/statistics/times.h"

// Whether a time has changed. A paired run asks this to know when to stop, and the gate to judge.
namespace assay::bench {

// The chance of an error that is accepted in each direction.
inline constexpr double kRisk = 0.05;

// After so many pairs, a paired run sets aside the rows that are decided.
inline constexpr std::array kLooks{3, 6, 12, 24};

enum class Speed : std::uint8_t { kFaster, kSame, kUndecided, kSlower };

struct Decision {
  Speed speed = Speed::kUndecided;
  Interval ratio;

  // The smallest change, as a ratio, that would have stood out from the noise.
  double resolution() const { return ratio.estimate / ratio.low; }
};

// One slow row fails a release, so that risk is shared among the `rows`. To pass, each row must
// clear the threshold by itself. Both risks are shared among the looks.
inline Decision decide(const Estimate& change, double threshold_percent, std::size_t rows,
                       std::size_t looks = 1) {
  const double threshold = 1 + threshold_percent / 100, risk = kRisk / static_cast<double>(looks);
  const Interval ratio = change.interval(risk / static_cast<double>(rows), risk);
  if (ratio.high <= threshold) {
    const bool faster = ratio.estimate < 1 / threshold && ratio.high < 1;
    return {faster ? Speed::kFaster : Speed::kSame, ratio};
  }
  const bool slower = ratio.estimate > threshold && ratio.low > std::sqrt(threshold);
  return {slower ? Speed::kSlower : Speed::kUndecided, ratio};
}

inline Decision decide_pairs(const Measurement& m, double threshold_percent, std::size_t rows) {
  return decide(paired_change(m), threshold_percent, rows, kLooks.size());
}

}  // namespace assay::bench
