// One thread takes a whole row, which comes from memory once and then stays in its cache. Only the
// first round of the search counts the whole row: later ones work on a copy of the keys that are
// still in range, typically a few percent of it. Where rows are too few, threads share each row's
// passes. The counts are integers, so that changes no bit.

#include <algorithm>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "assay/kernel/parallel.h"
#include "assay/sampling/histogram.h"
#include "assay/sampling/kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "assay/sampling/kernel_cpu.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

#include "assay/sampling/passes-inl.h"

namespace assay::sampling::HWY_NAMESPACE {
namespace {

// Filters rows one after another, and keeps its buffers between them.
template <typename T>
class RowFilter {
 public:
  RowFilter(const Args& args, int64_t threads) : args_(args), shares_(threads) {}

  // Returns the last kept column.
  int64_t filter(int64_t row) {
    const Rows& rows = args_.probabilities;
    T* const out = static_cast<T*>(args_.filtered) + row * rows.length;
    Keys keys(reinterpret_cast<const Key<T>*>(rows.row<T>(row)), rows.length);
    Search found = rows.step == 1 ? search_row(keys) : Search{};
    if (found.inside == 0) {
      // The row is strided, or has a -0, or is bad. Its keys are put where its result will be.
      keys = copy_keys(rows.row<T>(row), reinterpret_cast<Key<T>*>(out));
      found = search_row(keys);
    }
    if (found.inside == 0) {
      std::fill_n(out, rows.length, narrow<T>(std::numeric_limits<Wide<T>>::quiet_NaN()));
      return kBadRow;
    }

    const Cut<T> cut(found, args_.goal, rows.length, args_.filter_value);
    const int64_t last = find_nth(keys, static_cast<Key<T>>(found.range.low), cut.ties);
    const auto* values = reinterpret_cast<const T*>(keys.data());
    const auto filter_value = static_cast<Wide<T>>(args_.filter_value);
    for_shares([&](Share&, int64_t begin, int64_t end) {
      const int64_t turn = std::clamp(last + 1, begin, end);
      write_filtered<true>(values + begin, turn - begin, cut, filter_value, out + begin);
      write_filtered<false>(values + turn, end - turn, cut, filter_value, out + turn);
    });
    return last;
  }

 private:
  using Keys = std::span<const Key<T>>;

  // So few keys are cheaper to order than to count into bins.
  static constexpr size_t kFew = 24;
  // It stays in L1 between the pass that checks it and the one that counts it.
  static constexpr int64_t kBlock = Histogram<T>::kWorthPacking;

  // What one thread keeps of its columns.
  struct alignas(64) Share {
    Histogram<T> histogram;
    bool has_bad_key = false;
    std::vector<Key<T>> candidates;
  };

  template <typename Body>
  void for_shares(const Body& body) {
    const int64_t length = args_.probabilities.length, count = std::ssize(shares_);
    if (count == 1) return body(shares_[0], 0, length);
    parallel_for(count, 1, [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) {
        body(shares_[i], length * i / count, length * (i + 1) / count);
      }
    });
  }

  Keys copy_keys(const T* from, Key<T>* to) const {
    const Rows& rows = args_.probabilities;
    for (int64_t i = 0; i < rows.length; ++i) to[i] = key_of(from[i * rows.step]);
    return Keys(to, rows.length);
  }

  // It has no result if a key is bad.
  Search search_row(Keys keys) {
    Search found = begin_search<T>(std::ssize(keys));
    if (keys.size() <= kFew) {
      return key_bounds(keys).second < kFirstBadKey<T> ? search_few(found, keys) : Search{};
    }
    for_shares([&](Share& share, int64_t begin, int64_t end) {
      share.has_bad_key = false;
      for (; begin < end && !share.has_bad_key; begin += kBlock) {
        const Keys block = keys.subspan(begin, std::min(kBlock, end - begin));
        const auto [lowest, highest] = key_bounds(block);
        share.has_bad_key = highest >= kFirstBadKey<T>;
        if (!share.has_bad_key) share.histogram.add(found.range, block, lowest, highest);
      }
      share.histogram.settle(found.range);
    });
    Share& all = shares_[0];
    const std::span<Share> others = std::span(shares_).subspan(1);
    for (Share& other : others) all.histogram.take(other.histogram);
    if (std::ranges::any_of(shares_, &Share::has_bad_key)) {
      all.histogram.clear();
      return {};
    }
    found = all.histogram.narrow(found, args_.goal);

    for_shares([&](Share& share, int64_t begin, int64_t end) {
      share.candidates.resize(std::min(found.inside, end - begin));
      keep_range(keys.subspan(begin, end - begin), found.range, share.candidates);
    });
    for (const Share& other : others) {
      all.candidates.insert(all.candidates.end(), other.candidates.begin(), other.candidates.end());
    }
    return search_candidates(found, all);
  }

  static void keep_range(Keys keys, const KeyRange& range, std::vector<Key<T>>& kept) {
    kept.resize(gather_range(keys, range, kept.data()) - kept.data());
  }

  Search search_candidates(Search found, Share& all) const {
    for (;; keep_range(all.candidates, found.range, all.candidates)) {
      const auto [lowest, highest] = key_bounds<Key<T>>(all.candidates);
      if (lowest == highest) return {{lowest, 0}, found.above, found.inside};
      if (all.candidates.size() <= kFew) return search_few(found, all.candidates);
      all.histogram.add(found.range, all.candidates, lowest, highest);
      all.histogram.settle(found.range);
      found = all.histogram.narrow(found, args_.goal);
      if (found.range.bits == 0) return found;
    }
  }

  Search search_few(const Search& search, Keys keys) const {
    Key<T> ordered[kFew];
    Key<T>* const end = std::copy(keys.begin(), keys.end(), ordered);
    std::sort(ordered, end, std::greater<>());
    Tally passed;
    for (Key<T>* run = ordered;;) {
      Key<T>* const next = std::upper_bound(run, end, *run, std::greater<>());
      const Tally ties = tally_of<T>(*run, next - run, 0);
      if (search.ends_among(passed + ties, args_.goal)) {
        return {{*run, 0}, search.above + passed, ties.count};
      }
      passed = passed + ties;
      run = next;
    }
  }

  const Args& args_;
  std::vector<Share> shares_;
};

void top_p(const Args& args) {
  const Rows& rows = args.probabilities;
  const int64_t grain = std::max<int64_t>(1, 32768 / (rows.length + 128));
  const int64_t sharing = std::min<int64_t>(thread_count(), rows.length / 16384);
  visit_dtype(rows.dtype, [&]<typename T>(std::type_identity<T>) {
    const auto filter_rows = [&](int64_t begin, int64_t end, int64_t threads) {
      RowFilter<T> filter(args, threads);
      for (int64_t row = begin; row < end; ++row) args.last_kept[row] = filter.filter(row);
    };
    if (sharing > rows.count) return filter_rows(0, rows.count, sharing);
    parallel_for(rows.count, grain,
                 [&](int64_t begin, int64_t end) { filter_rows(begin, end, 1); });
  });
}

}  // namespace
}  // namespace assay::sampling::HWY_NAMESPACE

#if HWY_ONCE
namespace assay::sampling {

HWY_EXPORT(top_p);

void top_p_cpu(const Args& args) { HWY_DYNAMIC_DISPATCH(top_p)(args); }

}  // namespace assay::sampling
#endif
