#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "assay/kernel/dtype.h"

// Rewards normalised within their groups. Groups are small, so one thread takes a whole one, in
// float64 and in order.
namespace assay::stats {

struct AdvantageArgs {
  const void* rewards = nullptr;  // Contiguous, as the advantages are, and of their dtype.
  void* advantages = nullptr;
  DType dtype = DType::kFloat32;
  int64_t count = 0;
  // Groups are runs of `size` rewards. Or they are the runs of equal `ids`, which are sorted, and
  // `order` has the place of each one's reward.
  int64_t size = 1;
  const int64_t* ids = nullptr;
  const int64_t* order = nullptr;
  double eps = 0, correction = 0;
  bool scale = true;

  ASSAY_HOST_DEVICE int64_t tasks() const { return ids == nullptr ? count / size : count; }
};

// The sum of term(i). For float64 rewards it has no digits to spare, so what each addition loses
// is kept (Knuth's two-sum).
template <typename T, typename Term>
ASSAY_HOST_DEVICE inline double group_sum(int64_t begin, int64_t end, const Term& term) {
  double sum = 0, lost = 0;
  for (int64_t i = begin; i < end; ++i) {
    const double value = term(i), next = sum + value;
    if constexpr (std::is_same_v<T, double>) {
      const double taken = next - sum;
      lost += (sum - (next - taken)) + (value - taken);
    }
    sum = next;
  }
  return std::isfinite(sum) ? sum + lost : sum;
}

// Does the task's group, if it is the first of one.
template <typename T>
ASSAY_HOST_DEVICE inline void normalize_group(const AdvantageArgs& args, int64_t task) {
  const int64_t* ids = args.ids;
  if (ids != nullptr && task > 0 && ids[task] == ids[task - 1]) return;
  const int64_t begin = ids == nullptr ? task * args.size : task;
  int64_t end = begin + (ids == nullptr ? args.size : 1);
  while (ids != nullptr && end < args.count && ids[end] == ids[begin]) ++end;
  const auto place = [&](int64_t i) { return ids == nullptr ? i : args.order[i]; };
  const auto reward = [&](int64_t i) -> double {
    return widen(static_cast<const T*>(args.rewards)[place(i)]);
  };

  // About the first reward, so that equal ones give exactly 0.
  const double pivot = reward(begin), members = static_cast<double>(end - begin);
  const double mean =
      group_sum<T>(begin, end, [&](int64_t i) { return reward(i) - pivot; }) / members;
  const auto distance = [&](int64_t i) { return reward(i) - pivot - mean; };
  const double squares =
      group_sum<T>(begin, end, [&](int64_t i) { return distance(i) * distance(i); });
  const double spread =
      args.scale ? std::sqrt(squares / (members - args.correction)) + args.eps : 1;
  for (int64_t i = begin; i < end; ++i) {
    const double advantage = distance(i) == 0 ? 0 : distance(i) / spread;
    static_cast<T*>(args.advantages)[place(i)] = narrow<T>(static_cast<Wide<T>>(advantage));
  }
}

// It launches on `stream`, and neither allocates nor synchronises.
void advantages_cuda(const AdvantageArgs& args, void* stream);

// Part of the table in cuda/kernels.h.
struct AdvantageKernels {
  decltype(&advantages_cuda) advantages = &advantages_cuda;
};

}  // namespace assay::stats
