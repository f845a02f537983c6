#include "bench/statistics/ranking.h"

#include <algorithm>
#include <span>

namespace assay::bench {

std::vector<Standing> ranking(const std::vector<const Measurement*>& field, const Index& report) {
  std::vector<Standing> order;
  order.reserve(field.size());
  for (const Measurement* m : field) order.push_back({m});
  std::ranges::stable_sort(order, {}, [&](auto& s) {
    return std::pair(s.measurement->near_miss, time_of(*s.measurement, report).log);
  });
  if (!std::ranges::all_of(field, [](auto* m) { return has_spread(*m); })) return order;

  const auto ranked =
      std::span(order).first(std::ranges::count(field, false, &Measurement::near_miss));
  for (std::size_t i = 0; i < ranked.size(); ++i) {
    Standing& standing = order[i];
    int faster = 0;
    for (Standing& earlier : std::span(order).first(i)) {
      const Estimate slower = time_over(*standing.measurement, *earlier.measurement, report);
      if (slower.interval().low > 1 + kTieMargin) {
        faster = std::max(faster + 1, earlier.place);
      } else {
        standing.tie = earlier.tie = true;
      }
    }
    standing.place = faster + 1;
  }
  std::ranges::stable_sort(ranked, {}, &Standing::place);
  return order;
}

}  // namespace assay::bench
