#pragma once

// Random low-rank updates, checked against long double. The CPU and CUDA tests share them.

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "assay/lora/kernel.h"

namespace assay::lora {

enum class Factor : uint8_t { kNone, kRows, kColumns };

inline constexpr DType kDTypes[] = {DType::kFloat64, DType::kFloat32, DType::kBFloat16,
                                    DType::kFloat16};

class Sample {
 public:
  // Rows are `gap` elements apart, and as many come before the first. A gap transposes the
  // operands.
  Sample(DType dtype, int64_t rows, int64_t columns, int64_t rank, Factor factor, int64_t gap = 0,
         DType operands = DType::kFloat32)
      : offset_(gap),
        elements_(gap + rows * (columns + gap)),
        before_(draw(dtype, elements_)),
        left_(draw(operands, rows * rank)),
        right_(draw(operands, rank * columns)),
        factor_(draw(operands, factor == Factor::kRows ? rows : columns)),
        problem_{.dtype = dtype,
                 .rows = rows,
                 .columns = columns,
                 .row_stride = columns + gap,
                 .rank = rank,
                 .left = {left_.data(), operands, gap > 0 ? 1 : rank, gap > 0 ? rows : 1},
                 .right = {right_.data(), operands, gap > 0 ? 1 : columns, gap > 0 ? rank : 1},
                 .factor = {factor == Factor::kNone ? nullptr : factor_.data(), operands,
                            factor == Factor::kRows, factor == Factor::kColumns},
                 .scale = -0.75} {}

  void poison_left() { std::fill(left_.begin(), left_.end(), std::byte{0xFF}); }

  template <typename Kernel>
  std::vector<std::byte> run(const Kernel& kernel) const {
    std::vector<std::byte> after = before_;
    Problem problem = problem_;
    problem.weight = after.data() + offset_ * size_of(problem.dtype);
    kernel(problem);
    return after;
  }

  void expect_right(const std::vector<std::byte>& after) const {
    const Problem& p = problem_;
    const int digits[] = {53, 24, 8, 11};
    const int precision = digits[static_cast<int>(p.dtype)];
    const long double epsilon = p.dtype == DType::kFloat64 ? 0x1p-53 : 0x1p-24;
    for (int64_t index = 0; index < elements_; ++index) {
      const auto got = load_element<double>(after.data(), p.dtype, index);
      long double right = load_element<double>(before_.data(), p.dtype, index), allowed = 0;
      const int64_t i = (index - offset_) / p.row_stride, j = (index - offset_) % p.row_stride;
      if (index >= offset_ && j < p.columns) {
        if (p.factor.data != nullptr) right *= p.factor.at<double>(i, j);
        long double terms = std::abs(right);
        for (int64_t k = 0; k < p.rank; ++k) {
          const long double term =
              p.left.at<long double>(i, k) * p.right.at<long double>(k, j) * p.scale;
          right += term;
          terms += std::abs(term);
        }
        if (std::isnan(right) && std::isnan(got)) continue;
        const int exponent = std::max(std::ilogb(right), p.dtype == DType::kFloat16 ? -14 : -126);
        allowed = std::ldexp(1.0L, exponent - precision) + 8 * epsilon * terms;
      }
      ASSERT_LE(std::abs(got - right), allowed) << "at " << i << ", " << j;
    }
  }

 private:
  static int64_t size_of(DType dtype) {
    return visit_dtype(dtype, []<typename T>(std::type_identity<T>) { return int64_t{sizeof(T)}; });
  }

  std::vector<std::byte> draw(DType dtype, int64_t count) {
    std::vector<std::byte> bytes(count * size_of(dtype));
    std::uniform_real_distribution<double> uniform(-1, 1);
    for (int64_t i = 0; i < count; ++i) store_element(bytes.data(), dtype, i, uniform(random_));
    return bytes;
  }

  std::mt19937 random_;
  int64_t offset_, elements_;
  std::vector<std::byte> before_, left_, right_, factor_;
  Problem problem_;
};

template <typename Kernel>
void expect_right_on_all_layouts(const Kernel& kernel) {
  for (const DType dtype : kDTypes) {
    for (const Factor factor : {Factor::kNone, Factor::kRows, Factor::kColumns}) {
      SCOPED_TRACE(testing::Message() << "dtype " << static_cast<int>(dtype) << ", factor "
                                      << static_cast<int>(factor));
      for (const Sample& sample :
           {Sample(dtype, 1, 1, 1, factor), Sample(dtype, 0, 5, 2, factor),
            Sample(dtype, 3, 9, 0, factor), Sample(dtype, 35, 264, 3, factor),
            Sample(dtype, 13, 37, 19, factor, 3, dtype)}) {
        sample.expect_right(sample.run(kernel));
      }
    }
  }
}

template <typename Kernel>
void expect_nans_to_spread(const Kernel& kernel) {
  for (const DType dtype : kDTypes) {
    Sample sample(dtype, 7, 40, 2, Factor::kNone);
    sample.poison_left();
    sample.expect_right(sample.run(kernel));
  }
}

}  // namespace assay::lora
