// The vectorised passes over a contiguous row. This header is compiled once for each Highway
// target, so its guard toggles.
#if defined(ASSAY_SAMPLING_PASSES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ASSAY_SAMPLING_PASSES_INL_H_
#undef ASSAY_SAMPLING_PASSES_INL_H_
#else
#define ASSAY_SAMPLING_PASSES_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>

#include "assay/kernel/vectors-inl.h"
#include "assay/sampling/cut.h"

HWY_BEFORE_NAMESPACE();
namespace assay::sampling::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using assay::HWY_NAMESPACE::load_pair;
using assay::HWY_NAMESPACE::store_pair;
using assay::HWY_NAMESPACE::WideTag;
using assay::HWY_NAMESPACE::WideVec;

// The lowest and the highest of one key or more.
template <typename K>
std::pair<K, K> key_bounds(std::span<const K> keys) {
  const hn::ScalableTag<K> d;
  const size_t lanes = hn::Lanes(d);
  auto lows = hn::Set(d, keys[0]);
  auto highs = lows;
  size_t i = 0;
  for (; i + lanes <= keys.size(); i += lanes) {
    const auto some = hn::LoadU(d, &keys[i]);
    lows = hn::Min(lows, some);
    highs = hn::Max(highs, some);
  }
  K low = hn::GetLane(hn::MinOfLanes(d, lows));
  K high = hn::GetLane(hn::MaxOfLanes(d, highs));
  for (; i < keys.size(); ++i) {
    low = std::min(low, keys[i]);
    high = std::max(high, keys[i]);
  }
  return {low, high};
}

// Copies the keys that are in `range`, and returns their end. `to` may be where the keys are. Few
// match, so a loop over a mask of 64 keys is faster than CompressStore, which AVX2 has to emulate.
template <typename K>
K* gather_range(std::span<const K> keys, const KeyRange& range, K* to) {
  const hn::CappedTag<K, 64> d;
  const size_t lanes = hn::Lanes(d);
  const auto prefix_bits = static_cast<K>(~uint64_t{0} << range.bits);
  const auto prefix = static_cast<K>(range.low);
  const auto bits = hn::Set(d, prefix_bits);
  const auto wanted = hn::Set(d, prefix);
  size_t i = 0;
  for (; i + 64 <= keys.size(); i += 64) {
    uint64_t matches = 0;
    for (size_t lane = 0; lane < 64; lane += lanes) {
      const auto match = hn::Eq(hn::And(hn::LoadU(d, &keys[i + lane]), bits), wanted);
      uint64_t some = 0;
      hn::StoreMaskBits(d, match, reinterpret_cast<uint8_t*>(&some));
      matches |= some << lane;
    }
    for (; matches != 0; matches &= matches - 1) *to++ = keys[i + std::countr_zero(matches)];
  }
  for (; i < keys.size(); ++i) {
    if ((keys[i] & prefix_bits) == prefix) *to++ = keys[i];
  }
  return to;
}

// The position at which `key` occurs for the `nth` time, counting from 1. There must be one.
template <typename K>
int64_t find_nth(std::span<const K> keys, K key, int64_t nth) {
  const hn::ScalableTag<K> d;
  const size_t lanes = hn::Lanes(d);
  const auto wanted = hn::Set(d, key);
  size_t i = 0;
  for (; i + lanes <= keys.size(); i += lanes) {
    const auto equal = hn::Eq(hn::LoadU(d, &keys[i]), wanted);
    const auto found = static_cast<int64_t>(hn::CountTrue(d, equal));
    if (found >= nth) break;
    nth -= found;
  }
  while (keys[i] != key || --nth > 0) ++i;
  return static_cast<int64_t>(i);
}

// Writes `count` normalised probabilities, or the normalised `filter_value` for those below the
// threshold, and unless kKeepTies for those at it.
template <bool kKeepTies, typename T>
void write_filtered(const T* from, int64_t count, const Cut<T>& cut, Wide<T> filter_value, T* to) {
  const WideTag<T> d;
  const auto step = static_cast<int64_t>(2 * hn::Lanes(d));
  const auto threshold = hn::Set(d, cut.threshold);
  const auto filler = hn::Set(d, filter_value);
  const auto scale = hn::Set(d, cut.scale);
  const auto total = hn::Set(d, cut.total);
  int64_t i = 0;
  for (; i + step <= count; i += step) {
    WideVec<T> a;
    WideVec<T> b;
    load_pair(from + i, a, b);
    // Selecting first keeps dropped subnormals, which are slow, out of the arithmetic.
    a = hn::IfThenElse(kKeepTies ? hn::Ge(a, threshold) : hn::Gt(a, threshold), a, filler);
    b = hn::IfThenElse(kKeepTies ? hn::Ge(b, threshold) : hn::Gt(b, threshold), b, filler);
    store_pair(hn::Div(hn::Mul(a, scale), total), hn::Div(hn::Mul(b, scale), total), to + i);
  }
  for (; i < count; ++i) {
    const Wide<T> value = widen(from[i]);
    const bool kept = kKeepTies ? value >= cut.threshold : value > cut.threshold;
    to[i] = narrow<T>(cut.normalised(kept ? value : filter_value));
  }
}

}  // namespace assay::sampling::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
