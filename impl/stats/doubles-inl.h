// Copies between tensors of any element type and small arrays of doubles. This header is compiled
// once for each Highway target, so its guard toggles.
#if defined(ASSAY_STATS_DOUBLES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ASSAY_STATS_DOUBLES_INL_H_
#undef ASSAY_STATS_DOUBLES_INL_H_
#else
#define ASSAY_STATS_DOUBLES_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "assay/kernel/vectors-inl.h"
#include "assay/stats/strided.h"

HWY_BEFORE_NAMESPACE();
namespace assay::stats::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Doubles = hn::ScalableTag<double>;
template <typename T>
using Narrow = hn::Rebind<T, Doubles>;

template <typename T>
constexpr bool kHasVectors = !std::is_same_v<T, Float16> || assay::HWY_NAMESPACE::kConvertsFloat16;

template <typename T>
HWY_INLINE hn::Vec<Doubles> load_doubles(const T* from) {
  const Doubles d;
  if constexpr (std::is_same_v<T, double>) {
    return hn::LoadU(d, from);
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return hn::ConvertTo(d, hn::LoadU(Narrow<T>(), from));
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return hn::PromoteTo(d, hn::PromoteTo(Narrow<int32_t>(), hn::LoadU(Narrow<T>(), from)));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = hn::LoadU(Narrow<uint16_t>(), reinterpret_cast<const uint16_t*>(from));
    const auto wide = hn::ShiftLeft<16>(hn::PromoteTo(Narrow<uint32_t>(), bits));
    return hn::PromoteTo(d, hn::BitCast(Narrow<float>(), wide));
  } else if constexpr (std::is_same_v<T, Float16>) {
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(from);
    return hn::PromoteTo(
        d, hn::PromoteTo(Narrow<float>(), hn::LoadU(Narrow<hwy::float16_t>(), halves)));
  } else {
    return hn::PromoteTo(d, hn::LoadU(Narrow<T>(), from));
  }
}

// Rounds as narrow<T> does.
template <typename T>
HWY_INLINE void store_doubles(hn::Vec<Doubles> values, T* to) {
  const Narrow<float> df;
  if constexpr (std::is_same_v<T, double>) {
    hn::StoreU(values, Doubles(), to);
  } else if constexpr (std::is_same_v<T, float>) {
    hn::StoreU(hn::DemoteTo(df, values), df, to);
  } else if constexpr (std::is_same_v<T, Float16>) {
    const Narrow<hwy::float16_t> dh;
    hn::StoreU(hn::DemoteTo(dh, hn::DemoteTo(df, values)), dh,
               reinterpret_cast<hwy::float16_t*>(to));
  } else {
    const Narrow<uint32_t> du;
    const Narrow<uint16_t> dh;
    const auto floats = hn::DemoteTo(df, values);
    const auto bits = hn::BitCast(du, floats);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
    const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(du, 0x7FFF)));
    const auto high =
        hn::IfThenElse(hn::RebindMask(du, hn::Eq(floats, floats)), rounded, hn::Set(du, 0x7FC0));
    hn::StoreU(hn::DemoteTo(dh, hn::BitCast(Narrow<int32_t>(), high)), dh,
               reinterpret_cast<uint16_t*>(to));
  }
}

template <typename T>
void read_run(const T* from, int64_t step, int64_t count, double* to) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(Doubles()));
  int64_t i = 0;
  if constexpr (kHasVectors<T>) {
    if (step == 1) {
#pragma GCC unroll 4
      for (; i + lanes <= count; i += lanes) hn::StoreU(load_doubles(from + i), Doubles(), to + i);
    }
  }
  for (; i < count; ++i) to[i] = to_double(from[i * step]);
}

// Reads `count` elements, from element `first` on.
inline void read_doubles(const Strided& from, int64_t first, int64_t count, double* to) {
  visit_element(from.element, [&]<typename T>(T) {
    for (int64_t done = 0; done < count;) {
      const int64_t run = std::min(count - done, from.run(first + done));
      read_run(static_cast<const T*>(from.data) + from.offset(first + done), from.strides[0], run,
               to + done);
      done += run;
    }
  });
}

template <typename T>
void write_doubles(const double* from, int64_t count, T* to) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(Doubles()));
  int64_t i = 0;
  if constexpr (kHasVectors<T>) {
#pragma GCC unroll 4
    for (; i + lanes <= count; i += lanes) store_doubles(hn::LoadU(Doubles(), from + i), to + i);
  }
  for (; i < count; ++i) to[i] = narrow<T>(static_cast<Wide<T>>(from[i]));
}

}  // namespace assay::stats::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
