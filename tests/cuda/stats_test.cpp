#include <gtest/gtest.h>

#include <tuple>

#include "emulator.h"
#include "tests/impl/stats_samples.h"

namespace assay::stats {
namespace {

Moments merged(const std::vector<Moments>& parts) {
  Moments moments{NAN, NAN, NAN};
  merge_cuda({parts.data(), static_cast<int64_t>(parts.size())}, &moments, nullptr);
  return moments;
}

Moments moments_of(const Sample& sample) {
  std::vector<Moments> parts(part_count_cuda(sample.length), {NAN, NAN, NAN});
  summarize_cuda(sample, parts.data(), nullptr);
  return merged(parts);
}

Moments moments_of(const Array& values, const Strided& weights = {}) {
  return moments_of({values.length(), values.view(), weights});
}

void whiten(const WhitenArgs& args) { whiten_cuda(args, nullptr); }

TEST(CudaStats, ReadsEveryTypeAndLength) {
  for (const int64_t length : {0, 1, 8, 9, 2048, 4101}) {
    for (const Element element : kElements) {
      const Array values(uniform(length, 0, 200), element);
      const Array weights(some_weights(length), element);
      expect_exact(moments_of(values), values.numbers(), std::vector<double>(length, 1));
      expect_exact(moments_of(values, weights.view()), values.numbers(), weights.numbers());
    }
  }
}

TEST(CudaStats, KeepsASmallSpreadAboutALargeMeanAndIgnoresMaskedNaN) {
  std::vector<double> numbers = uniform(10'003, 1e6 - 1, 1e6 + 1);
  numbers[2] = NAN;
  numbers[5000] = INFINITY;
  const Array values(numbers, Element::kFloat32);
  const Array weights(some_weights(values.length()), Element::kUInt8, {.skew = 3});
  expect_exact(moments_of(values, weights.view()), values.numbers(), weights.numbers());
}

TEST(CudaStats, BitsDependOnNeitherScheduleNorLayout) {
  const std::vector<double> numbers = uniform(37 * 200, -5, 9);
  const auto bits = [&](Layout layout) {
    const Moments found = moments_of(Array(numbers, Element::kFloat32, layout));
    return std::tuple(found.count, found.mean, found.variance);
  };
  const auto first = bits({});
  const emulator::ScopedSchedule backwards({emulator::Order::kDescending});
  for (const Layout layout : {Layout{}, {.skew = 1}, {.step = 2}, {.row = 37}, {.row = 2}}) {
    EXPECT_EQ(bits(layout), first);
  }
}

TEST(CudaStats, ABlockTakesEveryTileOfItsStride) {
  const Array values(uniform(1024 * 2048 + 5, -5, 9), Element::kFloat32);
  ASSERT_EQ(part_count_cuda(values.length()), 1024);
  const emulator::ScopedSchedule one_block({.max_blocks = 1});
  std::vector<Moments> parts(1024);
  summarize_cuda({values.length(), values.view()}, parts.data(), nullptr);
  std::vector<double> taken(values.numbers().begin(), values.numbers().begin() + 2048);
  taken.insert(taken.end(), values.numbers().end() - 5, values.numbers().end());
  expect_exact(parts[0], taken, std::vector<double>(taken.size(), 1));
}

TEST(CudaStats, MergesMorePartsThanThreads) {
  const std::vector<double> values = uniform(700, -5, 9);
  const std::vector<double> weights = some_weights(700);
  std::vector<Moments> parts(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (weights[i] != 0) parts[i] = {weights[i], values[i], 0};
  }
  expect_exact(merged(parts), values, weights);
}

TEST(CudaStats, WhitensIntoEveryDtypeByTheMergedParts) {
  const Array values(uniform(3 * 1001, -5, 9), Element::kFloat32, {.row = 1001});
  const Moments parts[] = {{2, 1, 8}, {}, {2, 3, 8}};
  for (const auto order : {emulator::Order::kAscending, emulator::Order::kDescending}) {
    const emulator::ScopedSchedule schedule({order});
    for (const DType dtype : kDTypes) {
      expect_whitened(values, {parts, 3}, {4, 2, 9}, dtype, true, whiten);
      expect_whitened(values, {parts + 1, 1}, {}, dtype, false, whiten);
      expect_whitened(values, {parts, 3}, {4, 2, 9}, dtype, false, whiten);
    }
  }
}

}  // namespace
}  // namespace assay::stats
