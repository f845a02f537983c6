#pragma once

// Arrays for the gradient kernels, and what either device's kernels must make of them.

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "assay/grads/kernel.h"

namespace assay::grads {

inline constexpr DType kDTypes[] = {DType::kFloat64, DType::kFloat32, DType::kBFloat16,
                                    DType::kFloat16};

class Problem {
 public:
  // The array starts `offset` elements into an allocation, and ends with it.
  void add(DType dtype, int64_t length, int offset = 0, double size = 1, double weight = 1) {
    std::vector<std::byte>& bytes = memory_.emplace_back((offset + length) * width(dtype));
    void* data = bytes.data() + offset * width(dtype);
    std::uniform_real_distribution<double> draw(-size, size);
    for (int64_t i = -offset; i < length; ++i) {
      store_element(data, dtype, i, i < 0 ? size : draw(random_));
    }
    arrays_.push_back({data, length, dtype, weight, static_cast<uint32_t>(random_())});
  }

  Arrays arrays() const { return arrays_; }

  void expect_sum(double got) const {
    long double sum = 0;
    for (const Array& array : arrays_) {
      for (int64_t i = 0; i < array.length; ++i) {
        const long double value = load_element<double>(array.data, array.dtype, i);
        sum += array.weight * value * value;
      }
    }
    EXPECT_NEAR(got, static_cast<double>(sum), static_cast<double>(sum) * 1e-14);
  }

  void expect_sketch(const std::vector<double>& got) const {
    long double sums[kSketchLength] = {};
    for (const Array& array : arrays_) {
      for (int64_t i = 0; i < array.length; ++i) {
        const long double value = load_element<double>(array.data, array.dtype, i);
        sums[0] += value * value;
        sums[1 + i % kSlots] += value * run_factor(array.salt + i / kSlots) * kRunScale;
      }
    }
    for (int i = 0; i < kSketchLength; ++i) {
      EXPECT_NEAR(got[i], static_cast<double>(sums[i]), static_cast<double>(sums[0]) * 1e-13) << i;
    }
  }

  // Compares all the memory, so a write before an array shows too.
  template <typename Scale>
  void expect_scaled(double factor, const Scale& scale) {
    auto wanted = memory_;
    for (size_t a = 0; a < arrays_.size(); ++a) {
      const Array& array = arrays_[a];
      void* to = wanted[a].data() + (wanted[a].size() - array.length * width(array.dtype));
      for (int64_t i = 0; i < array.length; ++i) {
        store_element(to, array.dtype, i, load_element<double>(to, array.dtype, i) * factor);
      }
    }
    scale(arrays(), factor);
    for (size_t a = 0; a < arrays_.size(); ++a) EXPECT_TRUE(memory_[a] == wanted[a]) << a;
  }

  // Every dtype and alignment, and lengths on both sides of a vector, a batch and a piece.
  static Problem varied() {
    Problem problem;
    int offset = 0;
    for (const int64_t length : {0, 1, 7, 64, 8193, 32768, 32769, 70001}) {
      for (const DType dtype : kDTypes) {
        problem.add(dtype, length, offset % 7, 1, 1.0 / (1 + offset % 3));
        ++offset;
      }
    }
    return problem;
  }

  // Values whose squares are beyond float32, and a factor that is too.
  template <typename Sum, typename Scale>
  static void expect_full_range(const Sum& sum, const Scale& scale) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      for (const double size : {3e38, 1e-39}) {
        Problem problem;
        problem.add(dtype, 333, 1, size);
        problem.expect_sum(sum(problem.arrays()));
        problem.expect_scaled(size > 1 ? 1e-50 : 0.3, scale);
      }
    }
  }

 private:
  static int64_t width(DType dtype) {
    return visit_dtype(dtype, []<typename T>(std::type_identity<T>) { return sizeof(T); });
  }

  std::mt19937_64 random_{1};
  std::vector<std::vector<std::byte>> memory_;
  std::vector<Array> arrays_;
};

}  // namespace assay::grads
