// The soft cap on a CPU. This header is compiled once for each Highway target, so its guard
// toggles.
#if defined(ASSAY_LOGITS_SOFT_CAP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ASSAY_LOGITS_SOFT_CAP_INL_H_
#undef ASSAY_LOGITS_SOFT_CAP_INL_H_
#else
#define ASSAY_LOGITS_SOFT_CAP_INL_H_
#endif

#include <hwy/highway.h>

#include <array>
#include <numbers>

#include "assay/logits/row_steps.h"
#include "assay/logits/segment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace assay::logits::HWY_NAMESPACE {

// With e = exp(-2 |a|), tanh |a| is (1 - e) / (1 + e), and its slope e (1 + tanh |a|)^2. The
// polynomial gives e - 1 directly, so neither cancels.
template <typename Real>
class SoftCap {
  using Tag = hn::ScalableTag<Real>;
  using Vec = hn::Vec<Tag>;

 public:
  explicit SoftCap(double gain)
      : gain_(static_cast<Real>(gain)), rate_(static_cast<Real>(-2 * std::numbers::log2e * gain)) {}

  // Replaces the logits, and returns their slopes.
  HWY_INLINE Vec apply(Vec& logits) const {
    const Tag d;
    const hn::RebindToUnsigned<Tag> du;
    const Vec one = hn::Set(d, 1), rounder = hn::Set(d, kRounder<Real> - kLowestExponent<Real>);
    const Vec exponent =
        hn::Max(hn::Mul(hn::Abs(logits), hn::Set(d, rate_)), hn::Set(d, kLowestExponent<Real>));
    const Vec rounded = hn::Add(exponent, rounder);
    const Vec fraction = hn::Add(exponent, hn::Sub(rounder, rounded));
    const Vec power = hn::BitCast(d, hn::ShiftLeft<kMantissaBits<Real>>(hn::BitCast(du, rounded)));

    constexpr auto kTaylor = exp2_polynomial<double>();
    constexpr int kDegree = sizeof(Real) == 8 ? 13 : 7;
    Vec sum = hn::Set(d, static_cast<Real>(kTaylor[kDegree]));
#pragma GCC unroll 16
    for (int k = kDegree - 1; k > 0; --k) {
      sum = hn::MulAdd(sum, fraction, hn::Set(d, static_cast<Real>(kTaylor[k])));
    }
    const Vec excess = hn::Mul(sum, fraction);
    const Vec shortfall = hn::NegMulAdd(power, excess, hn::Sub(one, power));
    const Vec size = hn::Div(shortfall, hn::Sub(hn::Set(d, 2), shortfall));
    logits = hn::IfThenElse(hn::Eq(logits, logits), hn::CopySignToAbs(size, logits), logits);
    const Vec above = hn::Add(one, size);
    return hn::Mul(hn::Mul(hn::MulAdd(power, excess, power), hn::Set(d, gain_)),
                   hn::Mul(above, above));
  }

  HWY_NOINLINE Capped<Real> operator()(Real logit) const {
    Vec value = hn::Set(Tag(), logit);
    const Vec slope = apply(value);
    return {hn::GetLane(value), hn::GetLane(slope)};
  }

 private:
  Real gain_, rate_;
};

// Caps a few blocks into a buffer in the cache, in any order, and summarises that.
template <typename T>
RowSummary<double> summarize_capped(const T* logits, int64_t stride, int64_t length, double scale,
                                    const SoftCap<Wide<T>> cap) {
  constexpr int64_t kBuffer = 4 * kBlock;
  const int64_t pair = step_length<T>() / 2;
  HWY_ALIGN T staged[kBlock];
  HWY_ALIGN Wide<T> capped[kBuffer];
  const auto cap_pairs = [&](const auto* from, int64_t count, Wide<T>* to) ASSAY_VECTOR_LAMBDA {
    for (int64_t i = 0; i < count; i += pair) {
      if (i % (2 * pair) == 0) prefetch_ahead(from + i);
      WideVec<T> a, b;
      load_pair(from + i, a, b);
      cap.apply(a), cap.apply(b);
      store_pair(a, b, to + i);
    }
  };
  RowSummary<double> summary;
  for (int64_t begin = 0; begin < length; begin += kBuffer) {
    const int64_t present = std::min(kBuffer, length - begin),
                  whole = present / (2 * pair) * 2 * pair;
    const T* first = logits + begin * stride;
    for (int64_t at = 0; at < whole; at += kBlock) {
      const int64_t count = std::min(kBlock, whole - at);
      cap_pairs(stage(first + at * stride, stride, count, staged), count, capped + at);
    }
    // In order, since padding would have a weight once it is capped.
    const int64_t padded = whole_steps<T>(present);
    for (int64_t i = whole; i < padded; ++i) capped[i] = i < present ? widen(first[i * stride]) : 0;
    cap_pairs(capped + whole, padded - whole, capped + whole);
    summary = merge(summary, summarize_segment<true>(capped, 1, present, scale, false), scale);
  }
  return summary;
}

}  // namespace assay::logits::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
