#include "bench/worker/measure/stream.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/worker/measure/stream.cpp"
#include <hwy/foreach_target.h>
// The order matters.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace assay::bench::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Four places at once keep more reads in flight than one sequence does.
std::uint64_t read(const std::uint64_t* words, std::size_t bytes) {
  const hn::ScalableTag<std::uint64_t> d;
  const std::size_t quarter = bytes / sizeof *words / 4;
  auto a = hn::Zero(d), b = hn::Zero(d);
  for (std::size_t i = 0; i < quarter; i += hn::Lanes(d)) {
    a = hn::Add(a, hn::Add(hn::Load(d, words + i), hn::Load(d, words + quarter + i)));
    b = hn::Add(
        b, hn::Add(hn::Load(d, words + 2 * quarter + i), hn::Load(d, words + 3 * quarter + i)));
  }
  return hn::GetLane(hn::SumOfLanes(d, hn::Add(a, b)));
}

void copy(const std::uint64_t* from, std::uint64_t* to, std::size_t bytes) {
  const hn::ScalableTag<std::uint64_t> d;
  for (std::size_t i = 0; i < bytes / sizeof *from; i += hn::Lanes(d)) {
    hn::Stream(hn::Load(d, from + i), d, to + i);
  }
  hwy::FlushStream();
}

}  // namespace assay::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace assay::bench {

HWY_EXPORT(read);
HWY_EXPORT(copy);

std::uint64_t stream_read(const std::uint64_t* words, std::size_t bytes) {
  return HWY_DYNAMIC_DISPATCH(read)(words, bytes);
}

void stream_copy(const std::uint64_t* from, std::uint64_t* to, std::size_t bytes) {
  HWY_DYNAMIC_DISPATCH(copy)(from, to, bytes);
}

}  // namespace assay::bench
#endif
