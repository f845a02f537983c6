#include "bench/worker/verify/timed_inputs.h"

#include <algorithm>

namespace assay::bench {
namespace {

// Whole elements of any dtype, so that each value is one that the case could have had there.
constexpr std::int64_t kWord = 8;
constexpr std::int64_t kPrimeStride = 1'000'003;

}  // namespace

TimedInputs::TimedInputs(const Worker& worker, const Task& task) : Inputs(worker, task, 0) {
  if (task.spec.mutates) return;
  const Inputs last(worker, task, kLastVariant);
  if (!can_refill_from(last)) return;
  const Observation mine = memory(), theirs = last.memory();
  for (std::size_t i = 0; i < mine.size(); ++i) {
    const at::Tensor& bytes = mine[i].values;
    const auto is_the_same = [&](const Bytes& other) { return other.mine.is_alias_of(bytes); };
    if (bytes.defined() && std::ranges::none_of(whole_, is_the_same)) {
      whole_.push_back({bytes, theirs[i].values});
    }
  }
  std::ranges::stable_sort(whole_, std::greater(), [](auto& bytes) { return bytes.mine.numel(); });
}

void TimedInputs::renew(bool last) {
  const auto exchange = [&] {
    for (const auto& [mine, theirs] : exchanged_) {
      const at::Tensor kept = mine.clone();
      mine.copy_(theirs);
      theirs.copy_(kept);
    }
  };
  exchange();  // Undoes the one before.
  exchanged_.clear();
  if (last) {
    exchanged_ = whole_;
  } else if (!whole_.empty() && whole_.front().mine.numel() >= kWord) {
    const auto& [mine, theirs] = whole_.front();
    const std::int64_t start = ++calls_ * kPrimeStride % (mine.numel() / kWord) * kWord;
    exchanged_.push_back({mine.narrow(0, start, kWord), theirs.narrow(0, start, kWord)});
  }
  exchange();
}

}  // namespace assay::bench
