#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "assay/sampling/cut.h"

namespace assay::sampling {

// One round of the search on a CPU. It is empty between rounds, and a round touches only the bins
// between its lowest and highest key, so short rows do not pay for all of them.
template <typename T>
class Histogram {
 public:
  // From so many keys on, they are counted in the quicker way.
  static constexpr size_t kWorthPacking = 4096;

  // `keys` are in the range, and lie between `lowest` and `highest`.
  void add(const KeyRange& range, std::span<const Key<T>> keys, uint64_t lowest, uint64_t highest) {
    low_ = std::min(low_, static_cast<int>((lowest - range.low) >> range.bin_bits()));
    high_ = std::max(high_, static_cast<int>((highest - range.low) >> range.bin_bits()));
    if (sizeof(T) == 8 || keys.size() < kWorthPacking) return count(keys, range);
    for (size_t first = 0; first < keys.size(); first += kMaxPacked) {
      const auto some = keys.subspan(first, std::min(kMaxPacked, keys.size() - first));
      if (packed_keys_ + some.size() > kMaxPacked) settle(range);
      count_packed(some, range);
      packed_keys_ += some.size();
    }
  }

  // It must follow the last `add`.
  void settle(const KeyRange& range) {
    if (std::exchange(packed_keys_, 0) > 0) unpack(low_, high_, range);
  }

  // Empties the other.
  void take(Histogram& other) {
    for (int bin = other.low_; bin <= other.high_; ++bin) {
      bins_[bin].count += other.bins_[bin].count;
      bins_[bin].offsets += other.bins_[bin].offsets;
    }
    low_ = std::min(low_, other.low_);
    high_ = std::max(high_, other.high_);
    other.clear();
  }

  // Ends the round.
  Search narrow(const Search& search, const Goal& goal) {
    const auto tally_at = [&](int bin) {
      return tally_of<T>(search.range.bin(bin).low, bins_[bin].count,
                         static_cast<double>(bins_[bin].offsets));
    };
    Search found;
    Tally passed;
    for (int top = high_; found.inside == 0 && top >= low_; top -= kGroup) {
      found = search_bins(search, goal, top, std::max(low_, top - kGroup + 1), passed, tally_at);
    }
    clear();
    return found;
  }

  void clear() {
    if (low_ <= high_) std::fill(bins_.begin() + low_, bins_.begin() + high_ + 1, Bin{});
    low_ = kMaxBins;
    high_ = -1;
  }

 private:
  // Bins are summed in groups, which keeps the rounding small enough for float64 results.
  static constexpr int kGroup = 32;
  // A packed word has a count above kCountShift, and below it the sum of that many 31-bit keys.
  static constexpr int kCountShift = 47;
  static constexpr size_t kMaxPacked = size_t{1} << 16;
  // Neighbouring keys go to different copies of a bin, so that ties do not wait for each other.
  static constexpr int kCopies = 4, kStep = 16;
  // Not a multiple of 4 KiB, at which distance a processor mistakes one address for another.
  static constexpr int kCopyStride = kMaxBins + 136;

  struct Bin {
    int64_t count = 0;
    std::conditional_t<sizeof(T) == 8, __uint128_t, uint64_t> offsets = 0;
  };

  void count(std::span<const Key<T>> keys, const KeyRange& range) {
    const int shift = range.bin_bits();
    for (const uint64_t key : keys) {
      Bin& bin = bins_[(key - range.low) >> shift];
      bin.count += 1;
      bin.offsets += key & ((uint64_t{1} << shift) - 1);
    }
  }

  // One addition a key. This loop is most of the kernel's time.
  void count_packed(std::span<const Key<T>> keys, const KeyRange& range) {
    packed_.resize(kCopies * kCopyStride);
    uint64_t* const packed = packed_.data();
    const uint64_t one = (uint64_t{1} << kCountShift) - range.low;
    const auto count_all = [&](const auto& bin_of) {
      size_t i = 0;
      for (; i + kStep <= keys.size(); i += kStep) {
        // Memory would sit idle meanwhile.
        const auto ahead = reinterpret_cast<uintptr_t>(&keys[i]) + 2 * kWorthPacking * sizeof(T);
        __builtin_prefetch(reinterpret_cast<const char*>(ahead), 0, 2);
#pragma GCC unroll 16
        for (int j = 0; j < kStep; ++j) {
          const uint64_t key = keys[i + j];
          packed[j % kCopies * kCopyStride + bin_of(key)] += key + one;
        }
      }
      for (; i < keys.size(); ++i) packed[bin_of(keys[i])] += keys[i] + one;
    };
    if (range.bits == kKeyBits<T>) {
      count_all([](uint64_t key) { return key >> (kKeyBits<T> - kBinBits); });
    } else {
      count_all(
          [low = range.low, by = range.bin_bits()](uint64_t key) { return (key - low) >> by; });
    }
  }

  void unpack(int low, int high, const KeyRange& range) {
    for (int bin = low; bin <= high; ++bin) {
      uint64_t word = 0;
      for (int copy = 0; copy < kCopies; ++copy) {
        word += std::exchange(packed_[copy * kCopyStride + bin], 0);
      }
      const uint64_t count = word >> kCountShift;
      bins_[bin].count += static_cast<int64_t>(count);
      bins_[bin].offsets +=
          word - (count << kCountShift) - count * (range.bin(bin).low - range.low);
    }
  }

  std::vector<Bin> bins_ = std::vector<Bin>(kMaxBins);
  std::vector<uint64_t> packed_;
  size_t packed_keys_ = 0;
  int low_ = kMaxBins, high_ = -1;
};

}  // namespace assay::sampling
