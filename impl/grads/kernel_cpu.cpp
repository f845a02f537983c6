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

template <typename T>
double sum_squares(T* data, size_t length) {
  const size_t lanes = hn::Lanes(kDoubles), step = kVectors * lanes;
  Doubles sums[kVectors];
  for (Doubles& sum : sums) sum = hn::Zero(kDoubles);
  const size_t steps = length / (kStreams * step) * kStreams;
  for (size_t index = 0; index < steps; ++index) {
    const size_t i = step_start(index, steps, step);
    HWY_ALIGN Wide<T> buffer[kLongestStep];
    const Wide<T>* wide =
        std::is_same_v<T, BFloat16> ? nullptr : widen_step(data + i, step, buffer);
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) {
      Doubles values;
      if constexpr (std::is_same_v<T, BFloat16>) {
        values = load_bfloat16(data + i, v);
      } else {
        values = load(wide + v * lanes);
      }
      sums[v] = hn::MulAdd(values, values, sums[v]);
    }
  }
  for (size_t v = 1; v < kVectors; ++v) sums[0] = hn::Add(sums[0], sums[v]);
  double sum = hn::GetLane(hn::SumOfLanes(kDoubles, sums[0]));
  for (size_t i = steps * step; i < length; ++i) {
    const double value = widen(data[i]);
    sum += value * value;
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
    return sum_squares(static_cast<T*>(array.data) + first, length);
  });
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
HWY_EXPORT(scale_piece);

class Pieces {
 public:
  explicit Pieces(Arrays arrays) : arrays_(arrays), length_(piece_length(arrays)) {
    for (const Array& array : arrays) starts_.push_back(count() + count_pieces(array, length_));
  }

  int64_t count() const { return starts_.back(); }

  // Calls `body(index of the piece, its array, its first element, its length)` on the threads.
  template <typename Body>
  void for_each(const Body& body) const {
    constexpr int64_t kGrain = 4;
    parallel_for(count(), kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t piece = begin; piece < end; ++piece) {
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

void scale_cpu(Arrays arrays, double factor) {
  Pieces(arrays).for_each([&](int64_t, const Array& array, int64_t first, int64_t length) {
    HWY_DYNAMIC_DISPATCH(scale_piece)(array, first, length, factor);
  });
}

}  // namespace assay::grads
#endif
