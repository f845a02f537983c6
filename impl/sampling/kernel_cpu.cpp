// One thread takes a whole row, which comes from memory once and then stays in its cache. Only the
// first round of the search counts the whole row: later ones work on a copy of the keys that are
// still in range, typically a few percent of it.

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
  explicit RowFilter(const Args& args) : args_(args) {}

  // Returns the last kept column.
  int64_t filter(int64_t row) {
    const Rows& rows = args_.probabilities;
    T* const out = static_cast<T*>(args_.filtered) + row * rows.length;
    Keys keys(reinterpret_cast<const Key<T>*>(rows.row<T>(row)), rows.length);
    Bounds bounds{0, kFirstBadKey<T>};
    if (rows.step == 1) bounds = key_bounds(keys);
    if (bounds.second >= kFirstBadKey<T>) {
      // The row is strided, or has a -0, or is bad. Its keys are put where its result will be.
      keys = copy_keys(rows.row<T>(row), reinterpret_cast<Key<T>*>(out));
      bounds = key_bounds(keys);
    }
    if (bounds.second >= kFirstBadKey<T>) {
      std::fill_n(out, rows.length, narrow<T>(std::numeric_limits<Wide<T>>::quiet_NaN()));
      return kBadRow;
    }

    const Search found = search(keys, bounds);
    const Cut<T> cut(found, args_.goal, rows.length, args_.filter_value);
    const int64_t end = find_nth(keys, static_cast<Key<T>>(found.range.low), cut.ties) + 1;
    const auto* values = reinterpret_cast<const T*>(keys.data());
    const auto filter_value = static_cast<Wide<T>>(args_.filter_value);
    write_filtered<true>(values, end, cut, filter_value, out);
    write_filtered<false>(values + end, rows.length - end, cut, filter_value, out + end);
    return end - 1;
  }

 private:
  using Keys = std::span<const Key<T>>;
  using Bounds = std::pair<Key<T>, Key<T>>;

  // So few keys are cheaper to order than to count into bins.
  static constexpr size_t kFew = 24;

  Keys copy_keys(const T* from, Key<T>* to) const {
    const Rows& rows = args_.probabilities;
    for (int64_t i = 0; i < rows.length; ++i) to[i] = key_of(from[i * rows.step]);
    return Keys(to, rows.length);
  }

  Search search(Keys keys, Bounds bounds) {
    Search found = begin_search<T>(static_cast<int64_t>(keys.size()));
    while (bounds.first != bounds.second) {
      if (keys.size() <= kFew) return search_few(found, keys);
      found = histogram_.narrow(found, args_.goal, keys, bounds.first, bounds.second);
      if (found.range.bits == 0) return found;
      // Only a row's first round can need more room, and then the keys are not in this buffer.
      if (std::ssize(candidates_) < found.inside) candidates_.resize(found.inside);
      gather_range(keys, found.range, candidates_.data());
      keys = Keys(candidates_.data(), found.inside);
      bounds = key_bounds(keys);
    }
    return {{bounds.first, 0}, found.above, found.inside};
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
  Histogram<T> histogram_;
  std::vector<Key<T>> candidates_;
};

void top_p(const Args& args) {
  const Rows& rows = args.probabilities;
  const int64_t grain = std::max<int64_t>(1, 32768 / (rows.length + 128));
  visit_dtype(rows.dtype, [&]<typename T>(std::type_identity<T>) {
    parallel_for(rows.count, grain, [&](int64_t begin, int64_t end) {
      RowFilter<T> filter(args);
      for (int64_t row = begin; row < end; ++row) args.last_kept[row] = filter.filter(row);
    });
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
