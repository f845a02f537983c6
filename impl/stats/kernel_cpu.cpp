// Memory is read once, a block at a time, into doubles that stay in the L1 cache. There a block
// can afford the two-pass algorithm, and one loop serves every dtype and stride. Blocks and parts
// have fixed lengths and merge in a fixed order, so the bits do not depend on the thread count.

#include <algorithm>

#include "assay/kernel/parallel.h"
#include "assay/stats/kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "assay/stats/kernel_cpu.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

#include "assay/stats/doubles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace assay::stats::HWY_NAMESPACE {
namespace {

// Shorter for narrow vectors, so that no lane sums more than 128 terms in a row.
constexpr int64_t kBlock = std::min<int64_t>(1024, 256 * hn::MaxLanes(Doubles()));

HWY_INLINE double total(hn::Vec<Doubles> a, hn::Vec<Doubles> b) {
  return hn::GetLane(hn::SumOfLanes(Doubles(), hn::Add(a, b)));
}

// A select, because a product would let a masked NaN through.
HWY_INLINE hn::Vec<Doubles> counted(const double* values, hn::Vec<Doubles> weights) {
  return hn::IfThenZeroElse(hn::Eq(weights, hn::Zero(Doubles())), hn::Load(Doubles(), values));
}

// Both arrays have room for kBlock. Two sums of each kind hide the latency of an addition.
Moments summarize_block(double* values, double* weights, int64_t length) {
  const Doubles d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  for (; length % (2 * lanes) != 0; ++length) values[length] = weights[length] = 0;

  auto count0 = hn::Zero(d), count1 = count0, sum0 = count0, sum1 = count0, least = count0;
  for (int64_t i = 0; i < length; i += 2 * lanes) {
    const auto w0 = hn::Load(d, weights + i), w1 = hn::Load(d, weights + i + lanes);
    const auto x0 = counted(values + i, w0), x1 = counted(values + i + lanes, w1);
    hn::Store(x0, d, values + i);
    hn::Store(x1, d, values + i + lanes);
    least = hn::Min(least, hn::Min(w0, w1));
    count0 = hn::Add(count0, w0);
    count1 = hn::Add(count1, w1);
    sum0 = hn::MulAdd(w0, x0, sum0);
    sum1 = hn::MulAdd(w1, x1, sum1);
  }
  if (!hn::AllFalse(d, hn::Lt(least, hn::Zero(d)))) return {NAN, NAN, NAN};
  const double count = total(count0, count1);
  if (count == 0) return {};
  const double mean = total(sum0, sum1) / count;

  const auto pivot = hn::Set(d, mean);
  auto distances0 = hn::Zero(d), distances1 = distances0;
  auto squares0 = distances0, squares1 = distances0;
  for (int64_t i = 0; i < length; i += 2 * lanes) {
    const auto d0 = hn::Sub(hn::Load(d, values + i), pivot);
    const auto d1 = hn::Sub(hn::Load(d, values + i + lanes), pivot);
    const auto weighted0 = hn::Mul(hn::Load(d, weights + i), d0);
    const auto weighted1 = hn::Mul(hn::Load(d, weights + i + lanes), d1);
    distances0 = hn::Add(distances0, weighted0);
    distances1 = hn::Add(distances1, weighted1);
    squares0 = hn::MulAdd(weighted0, d0, squares0);
    squares1 = hn::MulAdd(weighted1, d1, squares1);
  }
  return moments_about(mean, count, total(distances0, distances1), total(squares0, squares1));
}

// A block is read in one burst, and memory would sit idle during its arithmetic.
void prefetch(const void* data, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64)
    __builtin_prefetch(static_cast<const char*>(data) + i, 0, 2);
}

void prefetch_block(const Strided& of, int64_t first, int64_t end) {
  if (first >= end || of.strides[0] != 1) return;
  visit_element(of.element, [&]<typename T>(T) {
    prefetch(static_cast<const T*>(of.data) + of.offset(first),
             std::min(kBlock, of.run(first)) * sizeof(T));
  });
}

Moments summarize_range(const Sample& sample, int64_t begin, int64_t end) {
  HWY_ALIGN double values[kBlock];
  HWY_ALIGN double weights[kBlock];
  const bool weighted = sample.weights.data != nullptr;
  if (!weighted) std::fill_n(weights, kBlock, 1.0);
  Moments moments;
  for (int64_t first = begin; first < end; first += kBlock) {
    const int64_t length = std::min(kBlock, end - first);
    read_doubles(sample.values, first, length, values);
    if (weighted) read_doubles(sample.weights, first, length, weights);
    prefetch_block(sample.values, first + kBlock, sample.length);
    if (weighted) prefetch_block(sample.weights, first + kBlock, sample.length);
    moments = merge(moments, summarize_block(values, weights, length));
  }
  return moments;
}

void whiten_range(const WhitenArgs& args, const Whitening& whitening, int64_t begin, int64_t end) {
  const Doubles d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const auto mean = hn::Set(d, whitening.mean);
  const auto scale = hn::Set(d, whitening.scale);
  const auto shift = hn::Set(d, whitening.shift);
  HWY_ALIGN double values[kBlock] = {};
  for (int64_t first = begin; first < end; first += kBlock) {
    const int64_t length = std::min(kBlock, end - first);
    if (whitening.counted) {
      read_doubles(args.values, first, length, values);
#pragma GCC unroll 4
      for (int64_t i = 0; i < length; i += lanes) {
        hn::Store(hn::MulAdd(hn::Sub(hn::Load(d, values + i), mean), scale, shift), d, values + i);
      }
    }
    visit_dtype(args.dtype, [&]<typename T>(std::type_identity<T>) {
      T* const out = static_cast<T*>(args.out) + first;
      write_doubles(values, length, out);
      prefetch(out + length, std::min(kBlock, args.length - first - length) * sizeof(T));
    });
  }
}

}  // namespace
}  // namespace assay::stats::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace assay::stats {
namespace {

constexpr int64_t kPart = 16384;

template <typename Body>
void for_each_part(int64_t length, const Body& body) {
  constexpr int64_t kPartsWorthAThread = 2;
  parallel_for(part_count_cpu(length), kPartsWorthAThread, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      body(part, part * kPart, std::min(length, (part + 1) * kPart));
    }
  });
}

}  // namespace

HWY_EXPORT(summarize_range);
HWY_EXPORT(whiten_range);

int64_t part_count_cpu(int64_t length) {
  return std::max<int64_t>(1, (length + kPart - 1) / kPart);
}

void summarize_cpu(const Sample& sample, Moments* parts) {
  for_each_part(sample.length, [&](int64_t part, int64_t begin, int64_t end) {
    parts[part] = HWY_DYNAMIC_DISPATCH(summarize_range)(sample, begin, end);
  });
}

// Not dispatched, so that ranks on different processors agree on the merge of their moments.
Moments merge_cpu(Parts parts) {
  if (parts.count == 1) return parts.data[0];
  const int64_t half = parts.count / 2;
  return merge(merge_cpu({parts.data, half}), merge_cpu({parts.data + half, parts.count - half}));
}

void whiten_cpu(const WhitenArgs& args) {
  const Whitening whitening = whitening_for(merge_cpu(args.parts), args.shift_mean);
  for_each_part(args.length, [&](int64_t, int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(whiten_range)(args, whitening, begin, end);
  });
}

}  // namespace assay::stats
#endif
