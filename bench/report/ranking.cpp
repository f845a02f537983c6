#include "bench/report/ranking.h"

#include <algorithm>
#include <cmath>

namespace assay::bench {
namespace {

class Comparer {
 public:
  explicit Comparer(const Measurement* tuned) : tuned_(tuned) {}

  // The time of `a` over that of `b`.
  Estimate ratio(const Measurement& a, const Measurement& b) const {
    if (!is_anchored(a) && !is_anchored(b)) return typical(a.seconds) / typical(b.seconds);
    return of_tuned(a) / of_tuned(b);
  }

  double seconds(const Measurement& m) const {
    return std::exp(is_anchored(m) ? of_tuned(m).log + typical(tuned_->seconds).log
                                   : typical(m.seconds).log);
  }

 private:
  bool is_anchored(const Measurement& m) const { return tuned_ && !m.anchor_seconds.empty(); }

  Estimate of_tuned(const Measurement& m) const {
    if (&m == tuned_) return {};
    return typical(m.seconds) / typical(is_anchored(m) ? m.anchor_seconds : tuned_->seconds);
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

  const auto splits_at = [&](std::size_t cut) {
    for (std::size_t fast = 0; fast < cut; ++fast) {
      for (std::size_t slow = cut; slow < order.size(); ++slow) {
        const Estimate ratio = comparer.ratio(*order[slow].measurement, *order[fast].measurement);
        if (ratio.interval().low <= 1 + kTieMargin) return false;
      }
    }
    return true;
  };
  for (std::size_t i = 0; i < order.size(); ++i) {
    Standing& standing = order[i];
    standing.tie = !splits_at(i);
    standing.place = standing.tie ? order[i - 1].place : static_cast<int>(i) + 1;
    if (standing.tie) order[i - 1].tie = true;
    if (tuned && standing.measurement != tuned) {
      standing.of_tuned = comparer.ratio(*standing.measurement, *tuned).interval();
    }
  }
  return order;
}

}  // namespace assay::bench
