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
  // `keys` are those of the search's range, and lie between `lowest` and `highest`.
  Search narrow(const Search& search, const Goal& goal, std::span<const Key<T>> keys,
                uint64_t lowest, uint64_t highest) {
    const KeyRange range = search.range;
    const auto low = static_cast<int>((lowest - range.low) >> range.bin_bits());
    const auto high = static_cast<int>((highest - range.low) >> range.bin_bits());
    if (sizeof(T) == 8 || keys.size() < kWorthPacking) {
      count(keys, range);
    } else {
      for (size_t first = 0; first < keys.size(); first += kMaxPacked) {
        count_packed(keys.subspan(first, std::min(kMaxPacked, keys.size() - first)), range);
        unpack(low, high, range);
      }
    }

    const auto tally_at = [&](int bin) {
      return tally_of<T>(range.bin(bin).low, bins_[bin].count,
                         static_cast<double>(bins_[bin].offsets));
    };
    Search found;
    Tally passed;
    for (int top = high; found.inside == 0 && top >= low; top -= kGroup) {
      found = search_bins(search, goal, top, std::max(low, top - kGroup + 1), passed, tally_at);
    }
    std::fill(bins_.begin() + low, bins_.begin() + high + 1, Bin{});
    return found;
  }

 private:
  // Bins are summed in groups, which keeps the rounding small enough for float64 results.
  static constexpr int kGroup = 32;
  static constexpr size_t kWorthPacking = 4096;
  // A packed word has a count above kCountShift, and below it the sum of that many 31-bit keys.
  static constexpr int kCountShift = 47;
  static constexpr size_t kMaxPacked = size_t{1} << 16;
  // Neighbouring keys go to different copies of a bin, so that ties do not wait for each other.
  static constexpr int kCopies = 4;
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
      for (; i + kCopies <= keys.size(); i += kCopies) {
#pragma GCC unroll 4
        for (int copy = 0; copy < kCopies; ++copy) {
          const uint64_t key = keys[i + copy];
          packed[copy * kCopyStride + bin_of(key)] += key + one;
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
};

}  // namespace assay::sampling
