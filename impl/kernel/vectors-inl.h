// Highway loads and stores between an element type T and vectors of Wide<T>. This header is
// compiled once for each target, so its guard toggles.
#if defined(ASSAY_KERNEL_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ASSAY_KERNEL_VECTORS_INL_H_
#undef ASSAY_KERNEL_VECTORS_INL_H_
#else
#define ASSAY_KERNEL_VECTORS_INL_H_
#endif

#include <hwy/highway.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "assay/kernel/half.h"

HWY_BEFORE_NAMESPACE();
namespace assay::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
using WideTag = hn::ScalableTag<Wide<T>>;
template <typename T>
using WideVec = hn::Vec<WideTag<T>>;

// Highway's emulation of float16, on the other targets, has no infinities and does not round.
constexpr bool kConvertsFloat16 = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

// Loads two vectors' worth of elements, at any alignment. Which element lands in which lane is
// unspecified, because bfloat16 widens without a shuffle that way; store_pair undoes the order.
template <typename T>
HWY_INLINE void load_pair(const T* from, WideVec<T>& a, WideVec<T>& b) {
  const WideTag<T> d;
  const size_t lanes = hn::Lanes(d);
  if constexpr (std::is_same_v<T, BFloat16>) {
    const hn::RebindToUnsigned<WideTag<T>> du;
    const auto both = hn::LoadU(du, reinterpret_cast<const uint32_t*>(from));
    a = hn::BitCast(d, hn::ShiftLeft<16>(both));
    b = hn::BitCast(d, hn::And(both, hn::Set(du, 0xFFFF0000U)));
  } else if constexpr (!std::is_same_v<T, Float16>) {
    a = hn::LoadU(d, from);
    b = hn::LoadU(d, from + lanes);
  } else if constexpr (kConvertsFloat16) {
    const hn::Rebind<hwy::float16_t, WideTag<T>> dh;
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(from);
    a = hn::PromoteTo(d, hn::LoadU(dh, halves));
    b = hn::PromoteTo(d, hn::LoadU(dh, halves + lanes));
  } else {
    Wide<T> wide[2 * hn::MaxLanes(d)];
    for (size_t i = 0; i < 2 * lanes; ++i) wide[i] = widen(from[i]);
    load_pair(wide, a, b);
  }
}

// Rounds to nearest even. For bfloat16 a NaN must have no payload in its low 16 bits, which holds
// for those that arithmetic makes and for those loaded from bfloat16.
template <typename T>
HWY_INLINE void store_pair(WideVec<T> a, WideVec<T> b, T* to) {
  const WideTag<T> d;
  const size_t lanes = hn::Lanes(d);
  if constexpr (std::is_same_v<T, BFloat16>) {
    const hn::RebindToUnsigned<WideTag<T>> du;
    const auto half = hn::Set(du, 0x7FFFU);
    const auto one = hn::Set(du, 1U);
    auto low = hn::BitCast(du, a);
    auto high = hn::BitCast(du, b);
    low = hn::Add(hn::Add(low, half), hn::And(hn::ShiftRight<16>(low), one));
    high = hn::Add(hn::Add(high, half), hn::And(hn::ShiftRight<16>(high), one));
    hn::StoreU(hn::OrAnd(hn::ShiftRight<16>(low), high, hn::Set(du, 0xFFFF0000U)), du,
               reinterpret_cast<uint32_t*>(to));
  } else if constexpr (!std::is_same_v<T, Float16>) {
    hn::StoreU(a, d, to);
    hn::StoreU(b, d, to + lanes);
  } else if constexpr (kConvertsFloat16) {
    const hn::Rebind<hwy::float16_t, WideTag<T>> dh;
    auto* halves = reinterpret_cast<hwy::float16_t*>(to);
    hn::StoreU(hn::DemoteTo(dh, a), dh, halves);
    hn::StoreU(hn::DemoteTo(dh, b), dh, halves + lanes);
  } else {
    Wide<T> wide[2 * hn::MaxLanes(d)];
    store_pair(a, b, wide);
    for (size_t i = 0; i < 2 * lanes; ++i) to[i] = narrow<T>(wide[i]);
  }
}

template <typename Real>
struct Extremes {
  Real min;
  Real max;  // NaN if any element is.
};

// `count` is a positive multiple of four vectors of Wide<T>. Floats of one sign are ordered like
// their bits, so integer comparisons find both extremes and any NaN without widening.
template <typename T>
HWY_INLINE Extremes<Wide<T>> extremes(const T* from, int64_t count) {
  using Signed = hwy::SignedFromSize<sizeof(T)>;
  const hn::ScalableTag<Signed> di;
  const hn::RebindToUnsigned<decltype(di)> du;
  const auto lanes = static_cast<int64_t>(hn::Lanes(di));
  auto highest = hn::Set(di, std::numeric_limits<Signed>::min());
  auto lowest = hn::Set(di, std::numeric_limits<Signed>::max());
  auto highest_unsigned = hn::Zero(du);
  for (int64_t i = 0; i < count; i += 2 * lanes) {
    const auto a = hn::LoadU(di, reinterpret_cast<const Signed*>(from + i));
    const auto b = hn::LoadU(di, reinterpret_cast<const Signed*>(from + i + lanes));
    highest = hn::Max(highest, hn::Max(a, b));
    lowest = hn::Min(lowest, hn::Min(a, b));
    highest_unsigned = hn::Max(highest_unsigned, hn::Max(hn::BitCast(du, a), hn::BitCast(du, b)));
  }
  const Signed high = hn::GetLane(hn::MaxOfLanes(di, highest));
  const Signed low = hn::GetLane(hn::MinOfLanes(di, lowest));
  const auto most_negative = hn::GetLane(hn::MaxOfLanes(du, highest_unsigned));
  const Wide<T> min = widen(low < 0 ? bit_cast<T>(most_negative) : bit_cast<T>(low));
  const Wide<T> max = widen(bit_cast<T>(high >= 0 ? high : low));
  return {min, std::isnan(min) ? min : max};
}

}  // namespace assay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
