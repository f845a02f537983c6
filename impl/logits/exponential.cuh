#pragma once

#include <cuda_runtime.h>

#include <cmath>

namespace assay::logits {

// The exponential in whichever base is cheapest. An exponent of n nats is n * kPerNat here, and
// the result is exactly 0 from kUnderflow down.
template <typename Real>
struct Exponential;

template <>
struct Exponential<double> {
  static constexpr double kPerNat = 1;
  static constexpr double kUnderflow = -800;
  __device__ static double of(double exponent) { return exp(exponent); }
  __device__ static double flushed(double exponent) { return exp(exponent); }
};

template <>
struct Exponential<float> {
  static constexpr double kPerNat = 1.4426950408889634;
  static constexpr float kUnderflow = -200;
  // Good to 2 units in the last place.
  __device__ static float of(float exponent) { return exp2f(exponent); }
  // The same in one instruction rather than four, but results below 2^-126 become 0.
  __device__ static float flushed(float exponent) {
#ifdef __CUDA_ARCH__
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
#else
    return exponent < -126 ? 0 : exp2f(exponent);
#endif
  }
};

// (logit - max) * rate, where rate is kPerNat / temperature. Subtracting first keeps the digits of
// large logits. The result is kUnderflow in place of anything less, or of NaN, so that a logit of
// -inf gives a finite exponent times a power of 0.
template <typename Real>
__device__ __forceinline__ Real exponent_of(Real logit, Real max, Real rate) {
  return fmax((logit - max) * rate, Exponential<Real>::kUnderflow);
}

}  // namespace assay::logits
