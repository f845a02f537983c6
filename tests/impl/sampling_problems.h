#pragma once

// What both top-p kernels are tested on, and a sort in long double to judge them.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "assay/sampling/kernel.h"

namespace assay::sampling {

using Kernel = std::function<void(const Args&)>;

struct Problem {
  std::vector<double> row;
  Goal goal{0.9, 1};
  double filter_value = 0;
  int64_t step = 1;
  int64_t skew = 0;  // Elements between an aligned address and the row.
};

// Uniform draws to a power, that sum to about 1.
inline std::vector<double> powers(int64_t length, double power) {
  std::mt19937_64 bits(length);
  std::vector<double> row(length);
  for (double& value : row) {
    value = std::pow(static_cast<double>(bits() >> 11) * 0x1p-53, power) * (power + 1) / length;
  }
  return row;
}

template <typename T>
double unit_in_last_place(double value) {
  const Key<T> key = key_of(narrow<T>(static_cast<Wide<T>>(value))) & ~Key<T>{1};
  return double{value_of<T>(key + 1)} - value_of<T>(key);
}

// The kernel gets the row twice, so that state left over from the first time shows.
template <typename T>
void expect_exact_as(const Kernel& kernel, DType dtype, const Problem& problem) {
  const auto length = static_cast<int64_t>(problem.row.size());
  const T nan = narrow<T>(std::numeric_limits<Wide<T>>::quiet_NaN());
  std::vector<T> storage(problem.skew + (length - 1) * problem.step + 1, nan);
  std::vector<long double> values(length);
  for (int64_t i = 0; i < length; ++i) {
    T& element = storage[problem.skew + i * problem.step];
    element = narrow<T>(static_cast<Wide<T>>(problem.row[i]));
    values[i] = widen(element);
  }
  Rows rows = matrix_rows(storage.data() + problem.skew, dtype, 2, length, 0);
  rows.step = problem.step;
  std::vector<T> filtered(2 * length, narrow<T>(7));
  int64_t last_kept[] = {-7, -7};
  kernel({rows, problem.goal, problem.filter_value, filtered.data(), last_kept});

  if (!std::ranges::all_of(values, [](auto value) { return value >= 0 && std::isfinite(value); })) {
    for (const int64_t column : last_kept) ASSERT_EQ(column, kBadRow);
    for (const T value : filtered) ASSERT_TRUE(std::isnan(widen(value)));
    return;
  }
  std::vector<int64_t> order(length);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](int64_t i) { return values[i]; });
  long double total = 0;
  int64_t kept = 0;
  while (kept < length && (total < problem.goal.mass || kept < problem.goal.count)) {
    total += values[order[kept++]];
  }
  for (const int64_t column : std::span(order).subspan(kept)) values[column] = problem.filter_value;
  total += static_cast<long double>(length - kept) * problem.filter_value;

  for (const int64_t column : last_kept) ASSERT_EQ(column, order[kept - 1]);
  for (int64_t i = 0; i < 2 * length; ++i) {
    const auto wanted = static_cast<double>(values[i % length] / total);
    const double ulps = sizeof(T) == 8 ? 8 : sizeof(T) == 4 ? 2 : 0.51;
    ASSERT_NEAR(widen(filtered[i]), wanted, ulps * unit_in_last_place<T>(wanted)) << "at " << i;
  }
}

inline void expect_exact(const Kernel& kernel, const std::vector<Problem>& problems) {
  for (const DType dtype : {DType::kFloat64, DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (size_t i = 0; i < problems.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "problem " << i << ", dtype " << static_cast<int>(dtype));
      visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
        expect_exact_as<T>(kernel, dtype, problems[i]);
      });
    }
  }
}

inline std::vector<Problem> short_rows() {
  std::vector<Problem> problems;
  for (const int length : {1, 2, 9, 24, 25, 65, 1031}) {
    problems.push_back({powers(length, 2), {0.7, 1}, 0, 1, length % 7});
  }
  problems.push_back({powers(300, 30), {0.9, 1}, 0x1p-12});
  problems.push_back({powers(300, 2), {0.01, 123}, 0, 3});
  problems.push_back({powers(300, 2), {0.5, 300}});
  problems.push_back({powers(300, 2), {1e-300, 1}});
  problems.push_back({{0.125, 0.25, 0.5, 0.125}, {0.75, 1}});
  problems.push_back({{0, 0.5, -0.0, 0, 0.25, -0.0}, {0.5, 4}, 0.125});
  problems.push_back({{0.25, 0, 0.25, 0}, {0.9, 1}, 0.125});
  problems.push_back({std::vector<double>(512, 0x1p-9), {0.5, 1}});
  return problems;
}

// Longer than one packed count on the CPU, and than a small block takes on a GPU.
inline std::vector<Problem> long_rows() {
  // A handful of keys, so that every round has most of the row in one bin, and sums carry.
  std::vector<double> crowded = powers(70'001, 1);
  for (double& value : crowded) value = 0x1p-16 * (1 - 0x1p-24 * std::ceil(value * 1e5));
  // The last tie that is kept is the row's first token, its last, and one either side of a slice.
  const std::vector<double> level(32'771, 0x1p-16);
  std::vector<Problem> problems{{powers(70'001, 2), {0.9, 1}, 0, 1, 1}, {crowded, {0.7, 1}}};
  for (const int kept : {1, 32'771, 8192, 8193}) problems.push_back({level, {1e-9, kept}, 0x1p-20});
  problems.push_back({powers(33'003, 20), {0.6, 1}, 0, 2});
  problems.back().row[30'000] = -0.0;
  return problems;
}

inline std::vector<Problem> bad_rows() {
  std::vector<Problem> problems;
  for (const double bad : {-0.5, double{INFINITY}, double{NAN}}) {
    problems.push_back({powers(77, 1)});
    problems.back().row[problems.size() * 38 - 38] = bad;
  }
  problems.push_back({powers(33'003, 1)});
  problems.back().row.back() = -1;
  return problems;
}

}  // namespace assay::sampling
