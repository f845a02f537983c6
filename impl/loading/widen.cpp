#include "assay/loading/widen.h"

#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "assay/loading/widen.cpp"
#include <hwy/foreach_target.h>
// The order matters.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace assay::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void widen_stream(const uint16_t* from, int64_t count, float* to) {
  const hn::ScalableTag<uint32_t> words;
  const hn::Rebind<uint16_t, decltype(words)> halves;
  const hn::RebindToFloat<decltype(words)> floats;
  const auto lanes = static_cast<int64_t>(hn::Lanes(words));
  const auto one = [&](int64_t i) { to[i] = std::bit_cast<float>(uint32_t{from[i]} << 16); };
  int64_t i = 0;
  for (; i < count && reinterpret_cast<uintptr_t>(to + i) % (lanes * sizeof(float)) != 0; ++i)
    one(i);
  for (; i + lanes <= count; i += lanes) {
    const auto bits = hn::ShiftLeft<16>(hn::PromoteTo(words, hn::LoadU(halves, from + i)));
    hn::Stream(hn::BitCast(floats, bits), floats, to + i);
  }
  for (; i < count; ++i) one(i);
  hwy::FlushStream();
}

}  // namespace assay::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace assay {

HWY_EXPORT(widen_stream);

void widen_bfloat16(const void* from, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(widen_stream)(static_cast<const uint16_t*>(from), count, to);
}

}  // namespace assay
#endif
