#include "bench/measure/stream.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/measure/stream.cpp"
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

float multiply(int steps) {
  const hn::ScalableTag<float> d;
  const auto factor = hn::Set(d, 0.999F), term = hn::Set(d, 0.001F);
  auto a = hn::Iota(d, 0), b = hn::Iota(d, 1), c = hn::Iota(d, 2), e = hn::Iota(d, 3);
  auto f = hn::Iota(d, 4), g = hn::Iota(d, 5), h = hn::Iota(d, 6), i = hn::Iota(d, 7);
  const auto step = [&](auto&... chains)
                        HWY_ATTR { ((chains = hn::MulAdd(chains, factor, term)), ...); };
  for (; steps > 0; --steps) step(a, b, c, e, f, g, h, i);
  return hn::GetLane(hn::MulAdd(hn::MulAdd(a, b, c), hn::MulAdd(e, f, g), hn::Add(h, i)));
}

}  // namespace assay::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace assay::bench {

HWY_EXPORT(read);
HWY_EXPORT(copy);
HWY_EXPORT(multiply);

std::uint64_t stream_read(const std::uint64_t* words, std::size_t bytes) {
  return HWY_DYNAMIC_DISPATCH(read)(words, bytes);
}

void stream_copy(const std::uint64_t* from, std::uint64_t* to, std::size_t bytes) {
  HWY_DYNAMIC_DISPATCH(copy)(from, to, bytes);
}

float multiply_and_add(int steps) { return HWY_DYNAMIC_DISPATCH(multiply)(steps); }

}  // namespace assay::bench
#endif
