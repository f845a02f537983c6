#include "bench/worker/verify/timed_inputs.h"

#include <ATen/MemoryOverlap.h>

#include <cmath>
#include <numbers>
#include <set>

namespace assay::bench {
namespace {

constexpr std::int64_t kColumns = 4;  // Any one may hold a zero, which no factor changes.
constexpr std::int64_t kPrimeStride = 1'000'003;

void exchange(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor kept = a.clone();
  a.copy_(b);
  b.copy_(kept);
}

// The new block is taken before the old one is freed, so they differ.
void move_elsewhere(const at::Tensor& bytes) {
  const at::Tensor moved = bytes.clone();
  bytes.storage().set_data_ptr_noswap(std::move(moved.storage().mutable_data_ptr()));
}

// The storages, each once.
Observation distinct(Observation memory) {
  std::set<const c10::StorageImpl*> seen;
  std::erase_if(memory, [&](const Leaf& leaf) {
    return !leaf.values.defined() ||
           !seen.insert(leaf.values.storage().unsafeGetStorageImpl()).second;
  });
  return memory;
}

}  // namespace

TimedInputs::TimedInputs(const Worker& worker, const Task& task)
    : Inputs(worker, task, 0), spec_(task.spec) {
  if (spec_.mutates) return;
  const Inputs last(worker, task, kLastVariant);
  if (!can_refill_from(last)) return;
  const Observation mine = distinct(memory()), theirs = distinct(last.memory());
  for (std::size_t i = 0; i < std::min(mine.size(), theirs.size()); ++i) {
    whole_.emplace_back(mine[i].values, theirs[i].values);
  }
}

std::vector<at::Tensor> TimedInputs::renew(bool last) {
  // What is changed for good, as a model's weights are, may repeat.
  if (spec_.mutates && !spec_.reset) return {};
  for (; !changed_.empty(); changed_.pop_back()) {
    exchange(changed_.back().first, changed_.back().second);
  }
  if (last) changed_ = whole_;
  for (const auto& [mine, theirs] : changed_) exchange(mine, theirs);
  if (spec_.reset) apply(spec_.reset);
  std::vector<at::Tensor> moved;
  for (const Leaf& leaf : distinct(memory())) move_elsewhere(moved.emplace_back(leaf.values));
  if (!last) change_every_row();
  return moved;
}

void TimedInputs::change_every_row() {
  // Multiples of the golden ratio never repeat, and consecutive ones lie far apart.
  const double factor = 0.9 - 0.4 * std::fmod(++calls_ * std::numbers::phi, 1);
  for (const Leaf& leaf : leaves()) {
    if (!leaf.values.defined()) continue;
    const at::Tensor rows = leaf.values.variable_data();  // Unseen by the version counter.
    if (!rows.is_floating_point() || rows.dim() == 0 ||
        at::has_internal_overlap(rows) == at::MemOverlap::Yes)
      continue;
    const std::int64_t width = std::min(kColumns, rows.size(-1));
    const at::Tensor columns =
        rows.narrow(-1, calls_ * kPrimeStride % (rows.size(-1) - width + 1), width);
    changed_.emplace_back(columns, columns.clone());
    columns.mul_(factor);
  }
}

}  // namespace assay::bench
