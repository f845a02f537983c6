#pragma once

// What the tests of the CPU and CUDA statistics kernels share. Neither includes Torch.

#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <random>
#include <vector>

#include "assay/stats/kernel.h"

namespace assay::stats {

inline constexpr Element kElements[] = {Element::kFloat64, Element::kFloat32, Element::kBFloat16,
                                        Element::kFloat16, Element::kUInt8,   Element::kInt32,
                                        Element::kInt64};
inline constexpr DType kDTypes[] = {DType::kFloat64, DType::kFloat32, DType::kBFloat16,
                                    DType::kFloat16};

struct Layout {
  int64_t skew = 0;  // Elements before the first.
  int64_t step = 1;
  int64_t row = 0;  // If positive, rows of this length with a gap between them.
};

// Numbers rounded to an element type, in memory that ends with the last and has garbage in its
// gaps.
class Array {
 public:
  Array(const std::vector<double>& numbers, Element element, Layout layout = {}) {
    const auto length = static_cast<int64_t>(numbers.size());
    const int64_t row = layout.row > 0 ? layout.row : std::max<int64_t>(length, 1);
    const int64_t pitch = row * layout.step + 3;
    const auto at = [&](int64_t i) {
      return layout.skew + i / row * pitch + i % row * layout.step;
    };
    view_ = {nullptr, element, row < length ? 2 : 1, {row, length / row}, {layout.step, pitch}};
    visit_element(element, [&]<typename T>(T) {
      bytes_.assign((at(std::max<int64_t>(length - 1, 0)) + 1) * sizeof(T), std::byte{0xFF});
      auto* data = reinterpret_cast<T*>(bytes_.data());
      view_.data = data + layout.skew;
      for (int64_t i = 0; i < length; ++i) {
        if constexpr (std::is_integral_v<T>) {
          data[at(i)] = static_cast<T>(numbers[i]);
        } else {
          data[at(i)] = narrow<T>(static_cast<Wide<T>>(numbers[i]));
        }
        rounded_.push_back(to_double(data[at(i)]));
      }
    });
  }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;

  const Strided& view() const { return view_; }
  const std::vector<double>& numbers() const { return rounded_; }
  int64_t length() const { return static_cast<int64_t>(rounded_.size()); }

 private:
  std::vector<std::byte> bytes_;
  std::vector<double> rounded_;
  Strided view_;
};

inline std::vector<double> uniform(int64_t length, double low, double high) {
  std::mt19937 generator(length);
  std::vector<double> numbers(length);
  for (double& number : numbers) number = std::uniform_real_distribution(low, high)(generator);
  return numbers;
}

// 0, 1 and 2 in turn.
inline std::vector<double> some_weights(int64_t length) {
  std::vector<double> weights(length);
  for (int64_t i = 0; i < length; ++i) weights[i] = static_cast<double>((i + 1) % 3);
  return weights;
}

inline void expect_exact(const Moments& found, const std::vector<double>& values,
                         const std::vector<double>& weights) {
  const auto sum = [&](auto term) {
    long double total = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      if (weights[i] != 0) total += weights[i] * term(static_cast<long double>(values[i]));
    }
    return total;
  };
  const long double count = sum([](long double) { return 1.0L; });
  const long double divisor = count == 0 ? 1 : count;
  const long double mean = sum([](long double x) { return x; }) / divisor;
  const long double variance =
      sum([&](long double x) { return (x - mean) * (x - mean); }) / divisor;
  const long double size = sum([](long double x) { return std::abs(x); }) / divisor;
  constexpr double kSlack = 8 * 0x1p-52;
  EXPECT_EQ(found.count, count);
  EXPECT_NEAR(found.mean, mean, kSlack * size);
  EXPECT_NEAR(found.variance, variance, kSlack * (variance + size * std::sqrt(variance)));
}

// `whiten` runs a kernel on WhitenArgs. `parts` merge to `moments`.
template <typename Whiten>
void expect_whitened(const Array& values, Parts parts, const Moments& moments, DType dtype,
                     bool shift_mean, Whiten whiten) {
  visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
    std::vector<T> out(values.length(), narrow<T>(NAN));
    whiten(WhitenArgs{values.length(), values.view(), parts, shift_mean, dtype, out.data()});
    constexpr double kEpsilons[] = {0x1p-52, 0x1p-23, 0x1p-7, 0x1p-10};
    for (int64_t i = 0; i < values.length(); ++i) {
      const double z = (values.numbers()[i] - moments.mean) / std::sqrt(moments.variance + 1e-6);
      const double wanted = moments.count == 0 ? 0 : z + (shift_mean ? 0 : moments.mean);
      const double allowed =
          (0.51 * kEpsilons[static_cast<int>(dtype)] + 0x1p-50) * (std::abs(wanted) + 1e-4) +
          0x1p-50 * std::abs(z);
      ASSERT_NEAR(widen(out[i]), wanted, allowed) << "at " << i;
    }
  });
}

}  // namespace assay::stats
