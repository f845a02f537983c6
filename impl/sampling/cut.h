#pragma once

// The search for the cut between a row's kept and dropped tokens, shared by host and device.
//
// A probability's bits, read as an integer key, are ordered like its value. Each round counts the
// keys of a range into bins, and narrows the range to the bin that holds the last kept token. The
// keys of a bin share their exponent, so its mass follows from two integers: how many keys it has,
// and the sum of their offsets from its lowest. Neither depends on the order of counting.

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "assay/kernel/half.h"

namespace assay::sampling {

template <typename T>
using Key = std::conditional_t<sizeof(T) == 8, uint64_t,
                               std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>;

// Without the sign.
template <typename T>
inline constexpr int kKeyBits = 8 * sizeof(T) - 1;

// Keys from here up are infinite, NaN or negative.
template <typename T>
inline constexpr uint64_t kFirstBadKey = std::is_same_v<T, double>     ? 0x7FF0000000000000
                                         : std::is_same_v<T, float>    ? 0x7F800000
                                         : std::is_same_v<T, BFloat16> ? 0x7F80
                                                                       : 0x7C00;

// Enough for the first round to take the whole exponent of any format.
inline constexpr int kBinBits = 11;
inline constexpr int kMaxBins = 1 << kBinBits;

// -0 has the key of 0.
template <typename T>
ASSAY_HOST_DEVICE inline Key<T> key_of(T value) {
  const auto bits = bit_cast<Key<T>>(value);
  return bits == Key<T>{1} << kKeyBits<T> ? 0 : bits;
}

template <typename T>
ASSAY_HOST_DEVICE inline Wide<T> value_of(uint64_t key) {
  return widen(bit_cast<T>(static_cast<Key<T>>(key)));
}

// The 2^bits keys from `low` up.
struct KeyRange {
  uint64_t low = 0;
  int bits = 0;

  ASSAY_HOST_DEVICE int bin_bits() const { return bits > kBinBits ? bits - kBinBits : 0; }
  ASSAY_HOST_DEVICE int bins() const { return 1 << (bits - bin_bits()); }
  ASSAY_HOST_DEVICE KeyRange bin(int index) const {
    return {low + (static_cast<uint64_t>(index) << bin_bits()), bin_bits()};
  }
};

struct Tally {
  int64_t count = 0;
  double mass = 0;

  ASSAY_HOST_DEVICE Tally operator+(const Tally& other) const {
    return {count + other.count, mass + other.mass};
  }
};

// Of `count` keys that share the exponent of `low`, and exceed it by `offsets` in all.
template <typename T>
ASSAY_HOST_DEVICE inline Tally tally_of(uint64_t low, int64_t count, double offsets) {
  if (count == 0) return {};
  const double spacing = double{value_of<T>(low | 1)} - value_of<T>(low & ~uint64_t{1});
  return {count, static_cast<double>(count) * value_of<T>(low) + offsets * spacing};
}

// Tokens are kept, from the most probable down, until they make up both of these.
struct Goal {
  double mass = 0;    // Positive.
  int64_t count = 0;  // No more than the row has.
};

struct Search {
  KeyRange range;      // Holds the key of the last kept token.
  Tally above;         // The tokens with higher keys.
  int64_t inside = 0;  // The tokens in the range. 0 stands for no result.

  // Whether the last kept token is among these, the highest of the range.
  ASSAY_HOST_DEVICE bool ends_among(const Tally& highest, const Goal& goal) const {
    const Tally kept = above + highest;
    return highest.count == inside || (kept.mass >= goal.mass && kept.count >= goal.count);
  }
};

template <typename T>
ASSAY_HOST_DEVICE inline Search begin_search(int64_t length) {
  return {{0, kKeyBits<T>}, {}, length};
}

// Looks for the cut in the bins from `high` down to `low`. `passed` tallies the bins above those,
// and takes these in too if the cut is not here.
template <typename TallyOfBin>
ASSAY_HOST_DEVICE inline Search search_bins(const Search& search, const Goal& goal, int high,
                                            int low, Tally& passed, const TallyOfBin& tally_at) {
  Tally run;
  for (int bin = high; bin >= low; --bin) {
    const Tally tally = tally_at(bin);
    if (tally.count == 0) continue;
    if (search.ends_among(passed + (run + tally), goal)) {
      return {search.range.bin(bin), search.above + (passed + run), tally.count};
    }
    run = run + tally;
  }
  passed = passed + run;
  return {};
}

// How many of the tokens in a range of one key, whose probability is `value`, are kept.
ASSAY_HOST_DEVICE inline int64_t ties_kept(const Search& search, const Goal& goal, double value) {
  const double above = search.above.mass;
  const auto all = static_cast<double>(search.inside);
  double ties = 1;
  if (above < goal.mass) {
    ties = value > 0 ? fmin(ceil((goal.mass - above) / value), all) : all;
    // The quotient was rounded.
    if (above + (ties - 1) * value >= goal.mass) ties -= 1;
    if (above + ties * value < goal.mass) ties += 1;
  }
  ties = fmax(ties, static_cast<double>(goal.count - search.above.count));
  return static_cast<int64_t>(fmin(ties, all));
}

// What a finished search says about the result.
template <typename T>
struct Cut {
  using Real = Wide<T>;

  Real threshold;  // The probability of the last kept token.
  int64_t ties;    // How many tokens of just that probability are kept.
  Real scale;      // A power of two that keeps `total` finite.
  Real total;      // The filtered row's sum, times `scale`.

  ASSAY_HOST_DEVICE Cut(const Search& search, const Goal& goal, int64_t length, double filter_value)
      : threshold(value_of<T>(search.range.low)), ties(ties_kept(search, goal, threshold)) {
    const double sum = search.above.mass + static_cast<double>(ties) * threshold +
                       static_cast<double>(length - search.above.count - ties) * filter_value;
    scale = sum > FLT_MAX ? 0x1p-64F : 1;
    total = static_cast<Real>(sum * scale);
  }

  ASSAY_HOST_DEVICE Real normalised(Real value) const { return value * scale / total; }
};

}  // namespace assay::sampling
