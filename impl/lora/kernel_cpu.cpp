// A matrix product whose sums never leave the registers: each tile of them is added to the weight
// as soon as it is complete. So the weight is read and written once, and nothing else leaves the
// cache. Every element takes the same steps, whichever tile or thread it falls to.

#include <hwy/aligned_allocator.h>
#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "assay/kernel/parallel.h"
#include "assay/lora/kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "assay/lora/kernel_cpu.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

#include "assay/kernel/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace assay::lora::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using assay::HWY_NAMESPACE::load_pair;
using assay::HWY_NAMESPACE::store_pair;
using assay::HWY_NAMESPACE::WideTag;
using assay::HWY_NAMESPACE::WideVec;

// A tile is this many rows of two vectors. With its operands, that fills AVX2's 16 registers.
constexpr int64_t kTileRows = kStripRows;
// A thread keeps about this much of `right` packed, in its second-level cache.
constexpr int64_t kPackedBytes = 1 << 17;

template <typename Real>
void gather(const Operand& from, int64_t first, int64_t step, int64_t count, Real* to) {
  const auto copy = [&]<typename Source>(std::type_identity<Source>) {
    const Source* data = static_cast<const Source*>(from.data) + first;
    if (std::is_same_v<Source, Real> && step == 1) {
      std::memcpy(to, data, count * sizeof(Real));
    } else {
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<Real>(widen(data[i * step]));
    }
  };
  visit_dtype(from.dtype, copy);
}

enum class Mode : uint8_t { kPlain, kFactor, kUndoes };

using Done = std::function<void(const Strip&)>;

// Updates the rows of one thread, a block of columns at a time.
template <typename T>
class Merger {
  using Real = Wide<T>;
  using Vec = WideVec<T>;
  static constexpr WideTag<T> d{};
  static constexpr int64_t kLanes = hn::MaxLanes(d);
  static constexpr int64_t kWidth = 2 * kLanes;

 public:
  Merger(const Problem& problem, bool undoes, const Done& done)
      : problem_(problem),
        done_(done),
        rank_(problem.rank),
        depth_(rank_ + 1),
        block_(round_up(done ? problem.columns
                             : std::clamp<int64_t>(kPackedBytes / (depth_ * int64_t{sizeof(Real)}),
                                                   1, problem.columns))),
        right_(allocate(block_ * depth_)),
        line_(allocate(block_)),
        left_(allocate(round_up(kTileRows * depth_))),
        old_(undoes ? allocate(2 * kTileRows * block_) : nullptr) {}

  void run(int64_t first_row, int64_t end_row) {
    for (int64_t column = 0; column < problem_.columns; column += block_) {
      const int64_t columns = std::min(block_, problem_.columns - column);
      pack_right(column, columns);
      for (int64_t row = first_row; row < end_row; row += kTileRows) {
        const int64_t rows = std::min(kTileRows, end_row - row);
        T* weight = static_cast<T*>(problem_.weight) + row * problem_.row_stride + column;
        const int64_t ahead = row + 2 * kTileRows <= end_row ? kTileRows * problem_.row_stride : 0;
        pack_left(row, rows);
        if (old_) {
          update_strip<Mode::kUndoes>(weight, rows, columns, ahead);
        } else if (problem_.factor.data == nullptr) {
          update_strip<Mode::kPlain>(weight, rows, columns, ahead);
        } else {
          update_strip<Mode::kFactor>(weight, rows, columns, ahead);
        }
        if (!done_) continue;
        const int64_t bytes = block_ * sizeof(T);
        char* old = reinterpret_cast<char*>(old_.get());
        done_({row, rows, old, old_ ? old + kTileRows * bytes : nullptr, bytes});
      }
    }
  }

 private:
  static int64_t round_up(int64_t count) { return (count + kWidth - 1) / kWidth * kWidth; }

  static hwy::AlignedFreeUniquePtr<Real[]> allocate(int64_t count) {
    auto memory = hwy::AllocateAligned<Real>(count);
    if (!memory) throw std::bad_alloc();
    std::fill_n(memory.get(), count, Real{0});
    return memory;
  }

  // store_pair would round a NaN with a payload into a number.
  static HWY_INLINE Vec without_payload(Vec values) {
    return hn::IfThenElse(hn::IsNaN(values), hn::Set(d, std::numeric_limits<Real>::quiet_NaN()),
                          values);
  }

  // For each tile of columns: a pair of vectors for each rank, then one of the columns' factors.
  void pack_right(int64_t column, int64_t columns) {
    const Operand &right = problem_.right, &factor = problem_.factor;
    Real* line = line_.get();
    for (int64_t k = 0; k < depth_; ++k) {
      if (k < rank_) {
        gather(right, k * right.row_stride + column * right.column_stride, right.column_stride,
               columns, line);
      } else if (factor.data == nullptr) {
        break;
      } else if (factor.column_stride != 0) {
        gather(factor, column * factor.column_stride, factor.column_stride, columns, line);
      } else {
        std::fill_n(line, columns, Real{1});
      }
      for (int64_t j = 0; j < columns; j += kWidth) {
        Vec a, b;
        if constexpr (std::is_same_v<T, BFloat16>) {  // As load_pair orders the weight.
          hn::LoadInterleaved2(d, line + j, a, b);
        } else {
          load_pair(line + j, a, b);
        }
        Real* to = right_.get() + j * depth_ + k * kWidth;
        hn::Store(without_payload(a), d, to);
        hn::Store(without_payload(b), d, to + kLanes);
      }
    }
  }

  // For each row: its value at each rank, then its factor.
  void pack_left(int64_t row, int64_t rows) {
    const Operand &left = problem_.left, &factor = problem_.factor;
    const bool by_row = factor.data != nullptr && factor.column_stride == 0;
    Real* to = left_.get();
    for (int64_t i = 0; i < rows; ++i) {
      if (rank_ > 0) {
        gather(left, (row + i) * left.row_stride, left.column_stride, rank_, to + i * depth_);
      }
      to[i * depth_ + rank_] = by_row ? factor.at<Real>(row + i, 0) : 1;
    }
    for (int64_t i = 0; i < rows * depth_; i += kLanes) {
      hn::Store(without_payload(hn::Load(d, to + i)), d, to + i);
    }
  }

  template <Mode kMode>
  HWY_NOINLINE void update_strip(T* weight, int64_t rows, int64_t columns, int64_t ahead) const {
    const int64_t stride = problem_.row_stride;
    const int64_t whole = rows == kTileRows ? columns / kWidth * kWidth : 0;
    for (int64_t j = 0; j < whole; j += kWidth) {
      update_tile<kMode>(weight + j, stride, j, ahead);
    }
    for (int64_t j = whole; j < columns; j += kWidth) {
      T edge[kTileRows][kWidth] = {};
      const size_t bytes = std::min(kWidth, columns - j) * sizeof(T);
      for (int64_t i = 0; i < rows; ++i) std::memcpy(edge[i], weight + i * stride + j, bytes);
      update_tile<kMode>(edge[0], kWidth, j, 0);
      for (int64_t i = 0; i < rows; ++i) std::memcpy(weight + i * stride + j, edge[i], bytes);
    }
  }

  // Meanwhile it fetches the tile that lies `ahead` elements on.
  template <Mode kMode>
  HWY_INLINE void update_tile(T* weight, int64_t stride, int64_t column, int64_t ahead) const {
    const Real *left = left_.get(), *right = right_.get() + column * depth_;
    const int64_t rank = rank_, depth = depth_;
    Vec first[kTileRows], second[kTileRows];
    HWY_ALIGN Real sums[kTileRows][kWidth];
    for (int64_t start = 0;; start += kRunOfRanks) {
      const int64_t end = std::min(start + kRunOfRanks, rank);
#pragma GCC unroll 6
      for (int64_t i = 0; i < kTileRows; ++i) first[i] = second[i] = hn::Zero(d);
#pragma GCC unroll 2
      for (int64_t k = start; k < end; ++k, right += kWidth) {
        const Vec a = hn::Load(d, right), b = hn::Load(d, right + kLanes);
#pragma GCC unroll 6
        for (int64_t i = 0; i < kTileRows; ++i) {
          const Vec value = hn::Set(d, left[i * depth + k]);
          first[i] = hn::MulAdd(value, a, first[i]);
          second[i] = hn::MulAdd(value, b, second[i]);
        }
      }
      if (start > 0) {
#pragma GCC unroll 6
        for (int64_t i = 0; i < kTileRows; ++i) {
          first[i] = hn::Add(first[i], hn::Load(d, sums[i]));
          second[i] = hn::Add(second[i], hn::Load(d, sums[i] + kLanes));
        }
      }
      if (end == rank && kMode != Mode::kUndoes) break;
#pragma GCC unroll 6
      for (int64_t i = 0; i < kTileRows; ++i) {
        hn::Store(first[i], d, sums[i]);
        hn::Store(second[i], d, sums[i] + kLanes);
      }
      if (end == rank) return add_and_undo(sums[0], weight, stride, column, ahead);
    }
    const Vec scale = hn::Set(d, scale_);
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i, weight += stride) {
      hwy::Prefetch(weight + ahead);
      Vec a, b;
      load_pair(weight, a, b);
      if constexpr (kMode == Mode::kFactor) {
        const Vec of_row = hn::Set(d, left[i * depth + rank]);
        a = hn::Mul(a, hn::Mul(of_row, hn::Load(d, right)));
        b = hn::Mul(b, hn::Mul(of_row, hn::Load(d, right + kLanes)));
      }
      store_pair(hn::MulAdd(scale, first[i], a), hn::MulAdd(scale, second[i], b), weight);
    }
  }

  // Apart from the products, whose sums would otherwise be spilled at every rank.
  HWY_NOINLINE void add_and_undo(const Real* sums, T* weight, int64_t stride, int64_t column,
                                 int64_t ahead) const {
    const Vec scale = hn::Set(d, scale_);
    const int64_t block = block_;
    T* old = reinterpret_cast<T*>(old_.get()) + column;
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i, weight += stride, old += block, sums += kWidth) {
      hwy::Prefetch(weight + ahead);
      const Vec first = hn::Load(d, sums), second = hn::Load(d, sums + kLanes);
      Vec a, b;
      load_pair(weight, a, b);
      std::memcpy(old, weight, kWidth * sizeof(T));
      store_pair(hn::MulAdd(scale, first, a), hn::MulAdd(scale, second, b), weight);
      load_pair(weight, a, b);
      store_pair(hn::NegMulAdd(scale, first, a), hn::NegMulAdd(scale, second, b),
                 old + kTileRows * block);
    }
  }

  const Problem& problem_;
  const Done& done_;
  const Real scale_ = static_cast<Real>(problem_.scale);
  const int64_t rank_, depth_, block_;
  const hwy::AlignedFreeUniquePtr<Real[]> right_, line_, left_, old_;
};

}  // namespace
}  // namespace assay::lora::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace assay::lora::HWY_NAMESPACE {
namespace {

void merge(const Problem& problem, bool undoes, const Done& done) {
  constexpr int64_t kGrainElements = 1 << 15;
  const int64_t strips = (problem.rows + kTileRows - 1) / kTileRows;
  const int64_t grain = kGrainElements / (kTileRows * problem.columns) + 1;
  parallel_for(strips, grain, [&](int64_t begin, int64_t end) {
    visit_dtype(problem.dtype, [&]<typename T>(std::type_identity<T>) {
      Merger<T>(problem, undoes, done)
          .run(begin * kTileRows, std::min(end * kTileRows, problem.rows));
    });
  });
}

}  // namespace
}  // namespace assay::lora::HWY_NAMESPACE

#if HWY_ONCE
namespace assay::lora {
namespace {
HWY_EXPORT(merge);
}

void merge_strips_cpu(const Problem& problem, bool undoes,
                      const std::function<void(const Strip&)>& done) {
  if (problem.rows > 0 && problem.columns > 0) HWY_DYNAMIC_DISPATCH(merge)(problem, undoes, done);
}

void merge_cpu(const Problem& problem) { merge_strips_cpu(problem, false, {}); }

}  // namespace assay::lora
#endif
