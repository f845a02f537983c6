// The CPU's loops over one segment of one row. This header is compiled once for each Highway
// target, so its guard toggles.
#if defined(ASSAY_LOGITS_SEGMENT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ASSAY_LOGITS_SEGMENT_INL_H_
#undef ASSAY_LOGITS_SEGMENT_INL_H_
#else
#define ASSAY_LOGITS_SEGMENT_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "assay/kernel/exp2-inl.h"
#include "assay/kernel/vectors-inl.h"
#include "assay/logits/row_steps.h"

// GCC at -O2 otherwise leaves some of these as a call for each vector, which costs 40% more time.
#define ASSAY_VECTOR_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace assay::logits::HWY_NAMESPACE {

using namespace assay::HWY_NAMESPACE;

// Logits are taken a block at a time. A block stays in L1 between the pass that finds its maximum
// and the pass that sums it, and is short enough for float32 lanes to sum accurately.
constexpr int64_t kBlock = std::min<int64_t>(2048, 256 * HWY_LANES(float));

// The loops take four vectors a step, to overlap the latencies of four polynomials.
template <typename T>
HWY_INLINE int64_t step_length() {
  return 4 * static_cast<int64_t>(hn::Lanes(WideTag<T>()));
}

template <typename T>
HWY_INLINE int64_t whole_steps(int64_t count) {
  return (count + step_length<T>() - 1) / step_length<T>() * step_length<T>();
}

// Where the step at `address` fetches from, 32 KiB ahead. Consecutive steps take turns among four
// pages, because the hardware follows each page on its own and so keeps more reads in flight.
HWY_INLINE uintptr_t among_four_pages(uintptr_t address, uintptr_t step_bytes) {
  constexpr uintptr_t kPage = 4096, kWindow = 4 * kPage;
  const uintptr_t turn = address % kWindow / step_bytes;
  return (address / kWindow + 2) * kWindow + turn % 4 * kPage + turn / 4 * step_bytes;
}

// Memory would sit idle during the arithmetic, so each step fetches its share of a later block.
template <typename T>
HWY_INLINE void prefetch_ahead(const T* step) {
  constexpr uintptr_t kDistance = kBlock * sizeof(T) + 1024;
  const auto address = reinterpret_cast<uintptr_t>(step);
  const uintptr_t bytes = step_length<T>() * sizeof(T);
#pragma GCC unroll 4
  for (uintptr_t byte = 0; byte < bytes; byte += 64) {
    hwy::Prefetch(reinterpret_cast<const char*>(address + kDistance + byte));
    // With 512-bit vectors the arithmetic outruns that one stream. This one fills L2.
    if constexpr (HWY_MAX_BYTES == 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(among_four_pages(address, bytes) + byte), 0,
                         2);
    }
  }
}

// The block as contiguous whole steps: in place if it is that already, or else copied to `buffer`
// and padded with -inf, which weighs nothing.
template <typename T>
HWY_INLINE const T* stage(const T* from, int64_t stride, int64_t count, T* buffer) {
  const int64_t padded = whole_steps<T>(count);
  if (stride == 1) {
    if (count == padded) return from;
    std::copy_n(from, count, buffer);
  } else {
    for (int64_t i = 0; i < count; ++i) buffer[i] = from[i * stride];
  }
  std::fill(buffer + count, buffer + padded, narrow<T>(-std::numeric_limits<Wide<T>>::infinity()));
  return buffer;
}

// Turns any logits into their distances below `max`, and those into weights.
template <typename T>
struct Weigher {
  using Real = Wide<T>;

  Weigher(Real row_max, double row_scale)
      : scale(row_scale),
        max(row_max),
        factor(static_cast<Real>(scale * std::numbers::log2e)),
        floor(kLowestExponent<Real> / factor) {}

  HWY_INLINE WideVec<T> distance(WideVec<T> logits) const {
    return hn::Max(hn::Sub(logits, hn::Set(WideTag<T>(), max)), hn::Set(WideTag<T>(), floor));
  }

  HWY_INLINE WideVec<T> weight(WideVec<T> below) const {
    return exp2_of_product(WideTag<T>(), below, hn::Set(WideTag<T>(), factor));
  }

  double scale;
  Real max;
  Real factor;
  Real floor;
};

// A block's share of a RowSummary's `rest` and `weighted`.
struct BlockSums {
  double rest;
  double weighted;
};

// `weigh(x)` replaces logits by their distances and returns their weights. This sums the weights,
// and their products with the distances.
template <bool kEntropy, typename T, typename Weigh>
HWY_INLINE BlockSums sum_weights(const T* block, int64_t count, const Weigh& weigh) {
  const WideTag<T> d;
  const int64_t step = step_length<T>();
  auto weights = hn::Zero(d);
  auto even = hn::Zero(d), odd = hn::Zero(d);
  for (int64_t i = 0; i < count; i += step) {
    prefetch_ahead(block + i);
    WideVec<T> x0, x1, x2, x3;
    load_pair(block + i, x0, x1);
    load_pair(block + i + step / 2, x2, x3);
    const auto w0 = weigh(x0), w1 = weigh(x1), w2 = weigh(x2), w3 = weigh(x3);
    weights = hn::Add(weights, hn::Add(hn::Add(w0, w1), hn::Add(w2, w3)));
    if constexpr (kEntropy) {
      even = hn::MulAdd(w2, x2, hn::MulAdd(w0, x0, even));
      odd = hn::MulAdd(w3, x3, hn::MulAdd(w1, x1, odd));
    }
  }
  return {hn::GetLane(hn::SumOfLanes(d, weights)),
          kEntropy ? hn::GetLane(hn::SumOfLanes(d, hn::Add(even, odd))) : 0};
}

// Sums any block. With kPeak it holds the maximum, one of which is left out.
template <bool kEntropy, bool kPeak, typename T>
HWY_INLINE BlockSums sum_carefully(const T* block, int64_t count, const Weigher<T> weigher) {
  const WideTag<T> d;
  auto peaks = hn::Zero(d);
  BlockSums sums = sum_weights<kEntropy>(block, count, [&](WideVec<T>& x) ASSAY_VECTOR_LAMBDA {
    x = weigher.distance(x);
    const auto weight = weigher.weight(x);
    if constexpr (!kPeak) return weight;
    const auto peak = hn::IfThenElseZero(hn::Eq(x, hn::Zero(d)), weight);
    peaks = hn::Add(peaks, peak);
    return hn::Sub(weight, peak);
  });
  if constexpr (kPeak) sums.rest += hn::GetLane(hn::SumOfLanes(d, peaks)) - 1;
  return {sums.rest, sums.weighted * weigher.scale};
}

// Whether sum_quickly can take a block whose lowest logit is `min`. Most blocks qualify.
template <typename T>
HWY_INLINE bool is_ordinary(Wide<T> min, const Weigher<T>& weigher) {
  constexpr bool kFusesMulAdd = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;
  return kFusesMulAdd && min - weigher.max > weigher.floor &&
         std::abs(weigher.max * weigher.factor) < 1024;
}

// One fused multiply-add gives a logit's exponent. It subtracts a rounded max * factor, so every
// exponent is too high by the same `excess`, which is taken out of the sums afterwards. Inlined
// into its caller, the loop would keep its sums in memory.
template <bool kEntropy, bool kCoarse, typename T>
HWY_NOINLINE BlockSums sum_quickly(const T* block, int64_t count, const Weigher<T> weigher) {
  const WideTag<T> d;
  const Wide<T> top = weigher.max * weigher.factor;
  const BlockSums sums =
      sum_weights<kEntropy>(block, count, [&](WideVec<T>& x) ASSAY_VECTOR_LAMBDA {
        x = hn::MulSub(x, hn::Set(d, weigher.factor), hn::Set(d, top));
        return exp2_unscaled<kCoarse>(d, x);
      });
  const double excess = std::fma(weigher.max, weigher.factor, -top);
  // The excess is under a thousand epsilons, so the first-order term of 2^-excess is enough.
  const double unit = kExp2Unit<Wide<T>, kCoarse> * (1 - excess * std::numbers::ln2);
  return {sums.rest * unit, (sums.weighted - excess * sums.rest) * unit * std::numbers::ln2};
}

// The start of the first step that has `value`, to the bit. There must be one.
template <typename T>
HWY_INLINE int64_t step_with(const T* block, T value) {
  using Bits = hwy::UnsignedFromSize<sizeof(T)>;
  const hn::ScalableTag<Bits> d;
  const auto wanted = hn::Set(d, bit_cast<Bits>(value));
  int64_t i = 0;
  while (hn::AllFalse(d, hn::Eq(hn::LoadU(d, reinterpret_cast<const Bits*>(block + i)), wanted))) {
    i += static_cast<int64_t>(hn::Lanes(d));
  }
  return i - i % step_length<T>();
}

// `coarse` allows the weights of 16-bit logits a relative error of 3e-6, for a 16-bit result.
template <bool kEntropy, typename T>
RowSummary<double> summarize_segment(const T* logits, int64_t stride, int64_t length, double scale,
                                     bool coarse) {
  constexpr auto kInfinity = std::numeric_limits<Wide<T>>::infinity();
  HWY_ALIGN T buffer[kBlock];
  RowSummary<double> summary;
  Weigher<T> weigher(-kInfinity, scale);
  for (int64_t begin = 0; begin < length; begin += kBlock) {
    const int64_t present = std::min(kBlock, length - begin);
    const T* block = stage(logits + begin * stride, stride, present, buffer);
    const int64_t count = whole_steps<T>(present);
    const Extremes<Wide<T>> found = extremes(block, count);
    const Wide<T> min = found.min, max = found.max;
    if (!(max < kInfinity)) return RowSummary<double>::invalid();
    if (max == -kInfinity) continue;
    const bool has_peak = max > weigher.max;
    if (has_peak) weigher.max = max;
    const auto add = [&](int64_t first, int64_t end) HWY_ATTR {
      if (first == end) return;
      const BlockSums sums = !is_ordinary(min, weigher) ? sum_carefully<kEntropy, false>(
                                                              block + first, end - first, weigher)
                                                        : coarse
                                 ? sum_quickly < kEntropy,
                      sizeof(T) == 2 > (block + first, end - first, weigher)
          : sum_quickly<kEntropy, false>(block + first, end - first, weigher);
      summary.rest += sums.rest;
      summary.weighted += sums.weighted;
    };
    if (!has_peak) {
      add(0, count);
      continue;
    }
    // Only the step with the peak needs the care that leaves it out.
    const int64_t peak = step_with(block, narrow<T>(max));
    const BlockSums sums = sum_carefully<kEntropy, true>(block + peak, step_length<T>(), weigher);
    summary = merge(summary, {max, sums.rest, sums.weighted}, scale);
    add(0, peak);
    add(peak + step_length<T>(), count);
  }
  return summary;
}

// Writes the gradient of every logit as if none were the label's. `row` holds no NaN, and `out` is
// contiguous.
template <typename T, typename Cap>
void differentiate_segment(const T* logits, int64_t stride, int64_t length, double scale,
                           const RowGradient<double>& row, const Cap cap, T* out) {
  using Real = Wide<T>;
  const WideTag<T> d;
  const int64_t step = step_length<T>();
  const Weigher<T> weigher(static_cast<Real>(row.max), scale);
  const auto offset = hn::Set(d, static_cast<Real>(row.offset));
  const auto slope = hn::Set(d, static_cast<Real>(row.slope));
  const auto scales = hn::Set(d, static_cast<Real>(scale));
  const auto gradient = [&](WideVec<T> x) ASSAY_VECTOR_LAMBDA {
    constexpr bool kCaps = !std::is_same_v<Cap, NoCap>;
    WideVec<T> through_cap = hn::Zero(d);
    if constexpr (kCaps) through_cap = cap.apply(x);
    const auto below = weigher.distance(x);
    const auto plain =
        hn::Mul(weigher.weight(below), hn::MulAdd(slope, hn::Mul(below, scales), offset));
    return kCaps ? hn::Mul(plain, through_cap) : plain;
  };

  HWY_ALIGN T buffer[kBlock];
  for (int64_t begin = 0; begin < length; begin += kBlock) {
    const int64_t present = std::min(kBlock, length - begin);
    const T* block = stage(logits + begin * stride, stride, present, buffer);
    T* to = present == whole_steps<T>(present) ? out + begin : buffer;
    for (int64_t i = 0; i < present; i += step) {
      prefetch_ahead(block + i);
      WideVec<T> x0, x1, x2, x3;
      load_pair(block + i, x0, x1);
      load_pair(block + i + step / 2, x2, x3);
      store_pair(gradient(x0), gradient(x1), to + i);
      store_pair(gradient(x2), gradient(x3), to + i + step / 2);
    }
    if (to == buffer) std::copy_n(buffer, present, out + begin);
  }
}

}  // namespace assay::logits::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
