#include "bench/report/ranking.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "bench/report/rounds.h"

namespace assay::bench {
namespace {

class Comparer {
 public:
  explicit Comparer(const Measurement* tuned) : tuned_(tuned) {}

  // The time of `a` over that of `b`.
  Estimate ratio(const Measurement& a, const Measurement& b) const {
    if (!is_anchored(a) && !is_anchored(b)) return typical_time(a) / typical_time(b);
    return of_tuned(a) / of_tuned(b);
  }

  double seconds(const Measurement& m) const {
    return std::exp(is_anchored(m) ? of_tuned(m).log + typical_time(*tuned_).log
                                   : typical_time(m).log);
  }

 private:
  bool is_anchored(const Measurement& m) const { return tuned_ && !m.anchor_seconds.empty(); }

  Estimate of_tuned(const Measurement& m) const {
    if (&m == tuned_) return {};
    return typical_time(m) /
           (is_anchored(m) ? typical_in(m, m.anchor_seconds) : typical_time(*tuned_));
  }

  const Measurement* tuned_;
};

}  // namespace

std::vector<Standing> ranking(const std::vector<const Measurement*>& field) {
  const auto found =
      std::ranges::find_if(field, [](auto* m) { return m->row.contender == "tuned"; });
  const Measurement* tuned = found == field.end() ? nullptr : *found;
  const Comparer comparer(tuned);
  std::vector<Standing> order;
  order.reserve(field.size());
  for (const Measurement* m : field) order.push_back({m, comparer.seconds(*m)});
  std::ranges::stable_sort(order, {}, &Standing::seconds);
  if (std::ranges::any_of(field, [](auto* m) { return m->seconds.size() < kFewestRounds; })) {
    return order;
  }

  const auto is_clearly_slower = [&](const Standing& slow, const Standing& fast) {
    return comparer.ratio(*slow.measurement, *fast.measurement).interval().low > 1 + kTieMargin;
  };
  for (std::size_t i = 0; i < order.size(); ++i) {
    Standing& standing = order[i];
    int faster = 0;
    for (Standing& earlier : std::span(order).first(i)) {
      if (is_clearly_slower(standing, earlier)) {
        faster = std::max(faster + 1, earlier.place);
      } else {
        standing.tie = earlier.tie = true;
      }
    }
    standing.place = faster + 1;
    if (tuned && standing.measurement != tuned) {
      standing.of_tuned = comparer.ratio(*standing.measurement, *tuned).interval();
    }
  }
  std::ranges::stable_sort(order, {}, &Standing::place);
  return order;
}

}  // namespace assay::bench
