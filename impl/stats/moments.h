#pragma once

#include <cmath>

#include "assay/kernel/host_device.h"

// The arithmetic that the CPU and CUDA kernels share. It is all in double, whatever the inputs are.
namespace assay::stats {

// The summary of some weighted values. It is all zeros when there are none.
struct Moments {
  double count = 0;  // The sum of the weights. A negative weight makes all three NaN.
  double mean = 0;
  double variance = 0;  // The population's.
};

// From the weighted sums of d and of d * d, where d is a value's distance from `pivot`, a rounded
// mean. The first sum is what that rounding missed, so nothing large cancels.
ASSAY_HOST_DEVICE inline Moments moments_about(double pivot, double count, double distances,
                                               double squares) {
  if (count == 0) return {};
  const double correction = std::isfinite(distances) ? distances / count : 0;
  const double variance = squares / count - correction * correction;
  return {count, pivot + correction, variance < 0 ? 0 : variance};
}

// Chan's update. Every term of the variance is positive.
ASSAY_HOST_DEVICE inline Moments merge(const Moments& a, const Moments& b) {
  const bool a_is_heavier = a.count >= b.count;
  const Moments heavy = a_is_heavier ? a : b;
  const Moments light = a_is_heavier ? b : a;
  if (light.count == 0) return heavy;
  const double count = a.count + b.count;
  const double share = light.count / count;
  const double rest = 1 - share;
  const double delta = light.mean - heavy.mean;
  // The second form keeps an infinite mean infinite.
  const double mean =
      std::isfinite(delta) ? heavy.mean + delta * share : heavy.mean * rest + light.mean * share;
  return {count, mean, (heavy.variance + delta * share * delta) * rest + light.variance * share};
}

inline constexpr double kVarianceEpsilon = 1e-6;

// Whitening is (x - mean) * scale + shift, or 0 if nothing was counted.
struct Whitening {
  double mean;
  double scale;
  double shift;
  bool counted;
};

ASSAY_HOST_DEVICE inline Whitening whitening_for(const Moments& moments, bool shift_mean) {
  return {moments.mean, 1 / std::sqrt(moments.variance + kVarianceEpsilon),
          shift_mean ? 0 : moments.mean, moments.count != 0};
}

}  // namespace assay::stats
