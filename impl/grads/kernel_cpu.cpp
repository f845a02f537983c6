// The threads share the pieces of all arrays in one parallel loop, so small arrays cost no more
// than large ones. The pieces' sums are added in order, whichever thread made them.

#include <algorithm>
#include <numeric>
#include <vector>

#include "assay/grads/kernel.h"
#include "assay/kernel/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "assay/grads/kernel_cpu.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

#include "assay/kernel/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace assay::grads::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using assay::HWY_NAMESPACE::load_pair;
using assay::HWY_NAMESPACE::store_pair;
using assay::HWY_NAMESPACE::WideTag;
using assay::HWY_NAMESPACE::WideVec;

constexpr hn::ScalableTag<double> kDoubles;
constexpr hn::Rebind<float, hn::ScalableTag<double>> kFloats;
using Doubles = hn::Vec<hn::ScalableTag<double>>;

// A step is this many vectors of doubles: enough independent sums to hide the latency of an add.
constexpr size_t kVectors = 8;
constexpr size_t kLongestStep = kVectors * hn::MaxLanes(kDoubles);

HWY_INLINE Doubles load(const double* from) { return hn::LoadU(kDoubles, from); }
HWY_INLINE Doubles load(const float* from) {
  return hn::PromoteTo(kDoubles, hn::LoadU(kFloats, from));
}
HWY_INLINE void store(Doubles values, double* to) { hn::StoreU(values, kDoubles, to); }
HWY_INLINE void store(Doubles values, float* to) {
  hn::StoreU(hn::DemoteTo(kFloats, values), kFloats, to);
}

// A step's elements as Wide<T>: where they are, or for 16-bit ones in `buffer`, in any order.
template <typename T>
HWY_INLINE Wide<T>* widen_step(T* data, size_t step, Wide<T>* buffer) {
  if constexpr (sizeof(T) > 2) {
    return data;
  } else {
    const WideTag<T> d;
#pragma GCC unroll 4
    for (size_t i = 0; i < step; i += 2 * hn::Lanes(d)) {
      WideVec<T> a, b;
      load_pair(data + i, a, b);
      hn::StoreU(a, d, buffer + i);
      hn::StoreU(b, d, buffer + i + hn::Lanes(d));
    }
    return buffer;
  }
}

// Vector `v` of a step, widened half a register at a time. That needs no shuffle between lanes,
// which would compete with the conversion for its port.
HWY_INLINE Doubles load_bfloat16(const BFloat16* step, size_t v) {
  const hn::Rebind<uint32_t, hn::ScalableTag<double>> du;
  const auto pairs = hn::LoadU(du, reinterpret_cast<const uint32_t*>(step) + v / 2 * hn::Lanes(du));
  const auto bits =
      v % 2 == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(du, 0xFFFF0000U));
  return hn::PromoteTo(kDoubles, hn::BitCast(kFloats, bits));
}

// Steps alternate between this many parts of a piece. The hardware prefetches each part on its own,
// which keeps more loads in flight than a single stream does.
constexpr size_t kStreams = 4;

HWY_INLINE size_t step_start(size_t index, size_t steps, size_t step) {
  return (index % kStreams * (steps / kStreams) + index / kStreams) * step;
}

// Calls `body(v, values)` on each vector of a step.
template <typename T, typename Body>
HWY_INLINE void read_step(T* data, const Body& body) {
  const size_t lanes = hn::Lanes(kDoubles);
  // The arithmetic fills the processor's window, which then holds too few loads.
  constexpr size_t kAhead = 1024, kLine = 64;
#pragma GCC unroll 8
  for (size_t byte = 0; byte < kVectors * lanes * sizeof(T); byte += kLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(data) + kAhead + byte);
  }
  HWY_ALIGN Wide<T> buffer[kLongestStep];
  const Wide<T>* wide =
      std::is_same_v<T, BFloat16> ? nullptr : widen_step(data, kVectors * lanes, buffer);
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      body(v, load_bfloat16(data, v));
    } else {
      body(v, load(wide + v * lanes));
    }
  }
}

// The slots of a sketch, as vectors that each cover the same place in every run.
template <typename T>
class Slots {
 public:
  // A step of a narrower target is less than a run.
  static constexpr size_t kLanes = hn::MaxLanes(kDoubles), kPerRun = kSlots / kLanes;
  static constexpr bool kFits = kPerRun >= 2 && kPerRun <= kVectors;

  Slots() {
    for (Doubles& sum : sums_) sum = hn::Zero(kDoubles);
  }

  HWY_INLINE void add(size_t v, Doubles values, const double* factors) {
    const Doubles factor = hn::Set(kDoubles, factors[v / kPerRun]);
    sums_[v % kPerRun] = hn::MulAdd(values, factor, sums_[v % kPerRun]);
  }

  HWY_INLINE void add_to(double* slots) const {
#pragma GCC unroll 8
    for (size_t v = 0; v < kPerRun; ++v) {
      double lanes[kLanes];
      hn::StoreU(sums_[v], kDoubles, lanes);
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const size_t interleaved = v / 2 * 2 * kLanes + 2 * lane + v % 2;
        slots[std::is_same_v<T, BFloat16> ? interleaved : v * kLanes + lane] += lanes[lane];
      }
    }
  }

 private:
  Doubles sums_[kPerRun];
};

// run_factor of so many runs, and of a few more. One by one, they would cost a quarter of the time.
void fill_factors(uint32_t first, size_t runs, double* factors) {
  const hn::Rebind<int32_t, hn::ScalableTag<double>> di;
  const hn::RebindToUnsigned<decltype(di)> du;
  for (size_t i = 0; i < runs; i += hn::Lanes(du)) {
    const auto spread =
        hn::Mul(hn::Add(hn::Iota(du, 0), hn::Set(du, first + i)), hn::Set(du, kRunMultipliers[0]));
    const auto mixed =
        hn::Mul(hn::Xor(spread, hn::ShiftRight<15>(spread)), hn::Set(du, kRunMultipliers[1]));
    hn::Store(hn::PromoteTo(kDoubles, hn::BitCast(di, mixed)), kDoubles, factors + i);
  }
}

// With kSketches, it also adds the elements to `slots`, with the factor of each run.
template <bool kSketches, typename T>
double sum_squares(T* data, size_t length, const double* factors, double* slots) {
  const size_t step = kVectors * hn::Lanes(kDoubles);
  Doubles sums[kVectors];
  for (Doubles& sum : sums) sum = hn::Zero(kDoubles);
  Slots<T> projection;
  const size_t steps = kSketches && !Slots<T>::kFits ? 0 : length / (kStreams * step) * kStreams;
  for (size_t index = 0; index < steps; ++index) {
    const size_t i = step_start(index, steps, step);
    read_step(data + i, [&](size_t v, Doubles values) HWY_ATTR {
      sums[v] = hn::MulAdd(values, values, sums[v]);
      if constexpr (kSketches) projection.add(v, values, factors + i / kSlots);
    });
  }
#pragma GCC unroll 8
  for (size_t v = 1; v < kVectors; ++v) sums[0] = hn::Add(sums[0], sums[v]);
  double sum = hn::GetLane(hn::SumOfLanes(kDoubles, sums[0]));
  if constexpr (kSketches) projection.add_to(slots);
  for (size_t i = steps * step; i < length; ++i) {
    const double value = widen(data[i]);
    sum += value * value;
    if constexpr (kSketches) slots[i % kSlots] += value * factors[i / kSlots];
  }
  return sum;
}

// In registers: through a buffer, a whole vector's load would wait for the stores of its halves.
HWY_INLINE WideVec<float> times(WideVec<float> values, Doubles factors) {
  const auto half = [&](hn::Vec<decltype(kFloats)> part) HWY_ATTR {
    return hn::DemoteTo(kFloats, hn::Mul(hn::PromoteTo(kDoubles, part), factors));
  };
#if HWY_TARGET == HWY_SCALAR
  return half(values);
#else
  return hn::Combine(WideTag<float>(), half(hn::UpperHalf(kFloats, values)),
                     half(hn::LowerHalf(kFloats, values)));
#endif
}

template <typename T>
void multiply(T* data, size_t length, double factor) {
  const size_t lanes = hn::Lanes(kDoubles), step = kVectors * lanes;
  const Doubles factors = hn::Set(kDoubles, factor);
  const size_t steps = length / (kStreams * step) * kStreams;
  for (size_t index = 0; index < steps; ++index) {
    T* at = data + step_start(index, steps, step);
    if constexpr (sizeof(T) == 2) {
#pragma GCC unroll 4
      for (size_t j = 0; j < step; j += 2 * hn::Lanes(WideTag<T>())) {
        WideVec<T> a, b;
        load_pair(at + j, a, b);
        store_pair(times(a, factors), times(b, factors), at + j);
      }
    } else {
#pragma GCC unroll 8
      for (size_t j = 0; j < step; j += lanes) store(hn::Mul(load(at + j), factors), at + j);
    }
  }
  for (size_t i = steps * step; i < length; ++i)
    data[i] = narrow<T>(scaled<T>(widen(data[i]), factor));
}

}  // namespace
}  // namespace assay::grads::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace assay::grads::HWY_NAMESPACE {
namespace {

double sum_piece(const Array& array, int64_t first, int64_t length) {
  return visit_dtype(array.dtype, [&]<typename T>(std::type_identity<T>) {
    return sum_squares<false>(static_cast<T*>(array.data) + first, length, nullptr, nullptr);
  });
}

void sketch_piece(const Array& array, int64_t first, int64_t length, double* sketch) {
  constexpr int64_t kRuns = 2048;
  HWY_ALIGN double factors[kRuns];
  for (const int64_t end = first + length; first < end; first += kRuns * kSlots) {
    const int64_t count = std::min(end - first, kRuns * kSlots);
    fill_factors(array.salt + first / kSlots, (count + kSlots - 1) / kSlots, factors);
    sketch[0] += visit_dtype(array.dtype, [&]<typename T>(std::type_identity<T>) {
      return sum_squares<true>(static_cast<T*>(array.data) + first, count, factors, sketch + 1);
    });
  }
}

void scale_piece(const Array& array, int64_t first, int64_t length, double factor) {
  visit_dtype(array.dtype, [&]<typename T>(std::type_identity<T>) {
    multiply(static_cast<T*>(array.data) + first, length, factor);
  });
}

}  // namespace
}  // namespace assay::grads::HWY_NAMESPACE

#if HWY_ONCE
namespace assay::grads {
namespace {

HWY_EXPORT(sum_piece);
HWY_EXPORT(sketch_piece);
HWY_EXPORT(scale_piece);

class Pieces {
 public:
  explicit Pieces(Arrays arrays) : arrays_(arrays), length_(piece_length(arrays)) {
    for (const Array& array : arrays) starts_.push_back(count() + count_pieces(array, length_));
  }

  int64_t count() const { return starts_.back(); }

  // Calls `body(index of the piece, its array, its first element, its length)` on the threads.
  // One thread goes through each `group` of pieces in order.
  template <typename Body>
  void for_each(const Body& body, int64_t group = 1) const {
    constexpr int64_t kGrain = 4;
    parallel_for((count() + group - 1) / group, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t piece = begin * group; piece < std::min(end * group, count()); ++piece) {
        const auto start = std::ranges::upper_bound(starts_, piece) - 1;
        const Array& array = arrays_[start - starts_.begin()];
        const int64_t first = (piece - *start) * length_;
        body(piece, array, first, std::min(length_, array.length - first));
      }
    });
  }

 private:
  Arrays arrays_;
  int64_t length_;
  std::vector<int64_t> starts_{0};  // Each array's first piece, and then the count.
};

}  // namespace

double sum_of_squares_cpu(Arrays arrays) {
  const Pieces pieces(arrays);
  std::vector<double> sums(pieces.count());
  pieces.for_each([&](int64_t piece, const Array& array, int64_t first, int64_t length) {
    sums[piece] = array.weight * HWY_DYNAMIC_DISPATCH(sum_piece)(array, first, length);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void sketch_cpu(Arrays arrays, double* sketch) {
  constexpr int64_t kMostGroups = 256;
  const Pieces pieces(arrays);
  const int64_t group = pieces.count() / kMostGroups + 1;
  std::vector<double> sums((pieces.count() / group + 1) * kSketchLength);
  pieces.for_each(
      [&](int64_t piece, const Array& array, int64_t first, int64_t length) {
        double* of_group = &sums[piece / group * kSketchLength];
        HWY_DYNAMIC_DISPATCH(sketch_piece)(array, first, length, of_group);
      },
      group);
  std::fill_n(sketch, kSketchLength, 0.0);
  for (size_t i = 0; i < sums.size(); ++i) sketch[i % kSketchLength] += sums[i];
  for (int slot = 1; slot < kSketchLength; ++slot) sketch[slot] *= kRunScale;
}

void scale_cpu(Arrays arrays, double factor) {
  Pieces(arrays).for_each([&](int64_t, const Array& array, int64_t first, int64_t length) {
    HWY_DYNAMIC_DISPATCH(scale_piece)(array, first, length, factor);
  });
}

}  // namespace assay::grads
#endif
