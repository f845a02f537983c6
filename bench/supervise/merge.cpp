#include "bench/supervise/merge.h"

#include <fmt/format.h>

#include <algorithm>

namespace assay::bench {
namespace {

template <typename T>
void raise_to(T& value, const T& other) {
  value = std::max(value, other);
}

void raise_each(std::vector<double>& values, const std::vector<double>& others) {
  values.resize(std::max(values.size(), others.size()));
  for (std::size_t i = 0; i < others.size(); ++i) raise_to(values[i], others[i]);
}

}  // namespace

Check merge(const std::vector<event::Checked>& ranks) {
  const auto worst = std::max_element(
      ranks.begin(), ranks.end(), [](auto& a, auto& b) { return b.check.is_worse_than(a.check); });
  Check merged = worst->check;
  if (merged.status == Status::kFail && ranks.size() > 1) {
    merged.reason = fmt::format("rank {}: {}", worst - ranks.begin(), merged.reason);
  }
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    raise_to(merged.max_error, ranks[rank].check.max_error);
    raise_to(merged.bound_used, ranks[rank].check.bound_used);
    if (merged.status < Status::kSkipped && ranks[rank].bits != ranks[0].bits) {
      merged.fail({Kind::kRanksDiffer, fmt::format("rank {} got other bits than rank 0", rank)});
    }
  }
  return merged;
}

Measurement merge(const std::vector<Measurement>& ranks) {
  Measurement merged = ranks.at(0);
  for (const Measurement& rank : ranks) {
    raise_each(merged.seconds, rank.seconds);
    raise_each(merged.kernel_seconds, rank.kernel_seconds);
    raise_each(merged.anchor_seconds, rank.anchor_seconds);
    raise_each(merged.floor_rounds, rank.floor_rounds);
    raise_to(merged.bytes_moved, rank.bytes_moved);
    raise_to(merged.host_peak_bytes, rank.host_peak_bytes);
    raise_to(merged.device_peak_bytes, rank.device_peak_bytes);
    raise_to(merged.output_bytes, rank.output_bytes);
    for (const auto& [name, value] : rank.counts) raise_to(merged.counts[name], value);
    for (const auto& [name, value] : rank.counters) raise_to(merged.counters[name], value);
  }
  return merged;
}

}  // namespace assay::bench
