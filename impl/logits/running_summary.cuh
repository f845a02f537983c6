#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <limits>

#include "assay/cuda/vector.cuh"
#include "assay/logits/exponential.cuh"
#include "assay/logits/row_summary.h"

namespace assay::logits {

template <typename T>
__device__ __forceinline__ T minus_infinity() {
  return narrow<T>(-std::numeric_limits<Wide<T>>::infinity());
}

// One thread's online softmax.
//
// RowSummary leaves one maximum out of its sum. Testing each logit for that would cost two
// instructions, so the thread holds its largest logit aside instead, one for each half of a
// packet: a packed min and max swap it with each newcomer, and the loser is what gets summed.
template <typename T>
class RunningSummary {
  using Real = Wide<T>;
  using Packet = cuda::Packet<T>;
  using Power = Exponential<Real>;

 public:
  __device__ explicit RunningSummary(Real rate) : rate_(rate) {
    const T nothing[] = {minus_infinity<T>(), minus_infinity<T>()};
    peaks_ = Packet::of(nothing);
  }

  // Overwrites `batch`.
  template <int kCount>
  __device__ __forceinline__ void add(cuda::Vector<T> (&batch)[kCount]) {
    const Real old_max = max();
#pragma unroll
    for (auto& vector : batch) {
#pragma unroll
      for (Packet& packet : vector.packets) cuda::sort_pair(packet, peaks_);
    }
    const Real new_max = max();

    // Each batch is summed apart, so that rounding grows with batches rather than logits.
    Real rest = 0;
    Real weighted = 0;
#pragma unroll
    for (const auto& vector : batch) {
#pragma unroll
      for (const Packet& packet : vector.packets) {
#pragma unroll
        for (int i = 0; i < Packet::kSize; ++i) {
          const Real exponent = exponent_of(packet.wide(i), new_max, rate_);
          const Real power = Power::flushed(exponent);
          rest += power;
          weighted += power * exponent;
        }
      }
    }

    const Real shift = exponent_of(old_max, new_max, rate_);
    const Real factor = Power::flushed(shift);
    weighted_ = (weighted_ + rest_ * shift) * factor + weighted;
    rest_ = rest_ * factor + rest;
  }

  __device__ RowSummary<Real> summary() const {
    constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
    const Real first = peaks_.wide(0);
    const Real last = peaks_.wide(Packet::kSize - 1);
    if (!(first < kInfinity && last < kInfinity)) return RowSummary<Real>::invalid();

    Real rest = rest_;
    Real weighted = weighted_;
    if constexpr (Packet::kSize == 2) {
      const Real exponent = exponent_of(fmin(first, last), max(), rate_);
      const Real power = Power::flushed(exponent);
      rest += power;
      weighted += power * exponent;
    }
    return {max(), rest, weighted * static_cast<Real>(1 / Power::kPerNat)};
  }

 private:
  __device__ Real max() const {
    if constexpr (Packet::kSize == 2) return fmax(peaks_.wide(0), peaks_.wide(1));
    return peaks_.wide(0);
  }

  Real rate_;
  Packet peaks_;  // NaN once a NaN has been added.
  // Over all logits but the peaks, relative to max(), with exponents in Power's base.
  Real rest_ = 0;
  Real weighted_ = 0;
};

}  // namespace assay::logits
