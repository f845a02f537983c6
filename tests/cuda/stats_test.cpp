#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <tuple>

#include "device.h"
#include "tests/impl/stats_samples.h"

namespace assay::stats {
namespace {

Strided on_device(Strided view, DeviceCopies& copies) {
  visit_element(view.element, [&]<typename T>(T) {
    view.data =
        copies.of(static_cast<const T*>(view.data), extent(view.rank, view.sizes, view.strides));
  });
  return view;
}

Moments merged(const std::vector<Moments>& parts) {
  Moments moments{NAN, NAN, NAN};
  DeviceCopies copies;
  merge_cuda({copies.of(parts.data(), std::ssize(parts)), std::ssize(parts)},
             copies.of(&moments, 1), nullptr);
  copies.copy_back();
  return moments;
}

std::vector<Moments> parts_of(const Sample& sample) {
  std::vector<Moments> parts(part_count_cuda(sample.length), {NAN, NAN, NAN});
  DeviceCopies copies;
  summarize_cuda(
      {sample.length, on_device(sample.values, copies), on_device(sample.weights, copies)},
      copies.of(parts.data(), std::ssize(parts)), nullptr);
  copies.copy_back();
  return parts;
}

Moments moments_of(const Array& values, const Strided& weights = {}) {
  return merged(parts_of({values.length(), values.view(), weights}));
}

void whiten(WhitenArgs args) {
  DeviceCopies copies;
  args.values = on_device(args.values, copies);
  args.parts.data = copies.of(args.parts.data, args.parts.count);
  args.out = copies.of(args.out, args.length, args.dtype);
  whiten_cuda(args, nullptr);
  copies.copy_back();
}

using CudaStats = DeviceTest;

TEST_F(CudaStats, ReadsEveryTypeAndLength) {
  for (const int64_t length : {0, 1, 8, 9, 2048, 4101}) {
    for (const Element element : kElements) {
      const Array values(uniform(length, 0, 200), element);
      const Array weights(some_weights(length), element);
      expect_exact(moments_of(values), values.numbers(), std::vector<double>(length, 1));
      expect_exact(moments_of(values, weights.view()), values.numbers(), weights.numbers());
    }
  }
}

TEST_F(CudaStats, KeepsASmallSpreadAboutALargeMeanAndIgnoresMaskedNaN) {
  std::vector<double> numbers = uniform(10'003, 1e6 - 1, 1e6 + 1);
  numbers[2] = NAN;
  numbers[5000] = INFINITY;
  const Array values(numbers, Element::kFloat32);
  const Array weights(some_weights(values.length()), Element::kUInt8, {.skew = 3});
  expect_exact(moments_of(values, weights.view()), values.numbers(), weights.numbers());
}

TEST_F(CudaStats, ANegativeWeightMakesEveryMomentNaN) {
  const Array values(uniform(5000, 0, 1), Element::kFloat32);
  for (const int at : {1, 2500, 4999}) {
    std::vector<double> numbers(5000, 0);
    numbers[at - 1] = 1;
    numbers[at] = -1;
    const Moments found = moments_of(values, Array(numbers, Element::kFloat32).view());
    EXPECT_TRUE(std::isnan(found.count) && std::isnan(found.mean) && std::isnan(found.variance));
  }
}

TEST_F(CudaStats, BitsDependOnNeitherScheduleNorLayout) {
  const std::vector<double> numbers = uniform(37 * 200, 0, 200);
  for (const Element element : kElements) {
    const auto bits = [&](Layout layout) {
      const Moments found = moments_of(Array(numbers, element, layout));
      return std::tuple(found.count, found.mean, found.variance);
    };
    const auto first = bits({});
    for (const Layout layout : {Layout{}, {.skew = 1}, {.step = 2}, {.row = 37}, {.row = 2}}) {
      EXPECT_EQ(in_another_order([&] { return bits(layout); }), first);
    }
  }
}

TEST_F(CudaStats, ReadsViewsOfEveryRank) {
  const Array storage(uniform(1000, -5, 9), Element::kFloat32);
  const Array weights(some_weights(1000), Element::kUInt8);
  for (Strided view : {Strided{.rank = 4, .sizes = {3, 1, 2, 50}, .strides = {7, 99, 100, 2}},
                       Strided{.rank = 4, .sizes = {9, 3, 2, 5}, .strides = {1, 12, 0, 40}},
                       Strided{.rank = 3, .sizes = {20, 7, 3}, .strides = {0, 3, 1}}}) {
    int64_t length = 1;
    for (int dim = 0; dim < view.rank; ++dim) length *= view.sizes[dim];
    std::vector<double> seen_values, seen_weights;
    for (int64_t i = 0; i < length; ++i) {
      seen_values.push_back(storage.numbers()[view.offset(i)]);
      seen_weights.push_back(weights.numbers()[i]);
    }
    view.data = storage.view().data;
    const Strided dense{weights.view().data, Element::kUInt8, 1, {length}};
    expect_exact(merged(parts_of({length, view, dense})), seen_values, seen_weights);
  }
}

// A grid takes this many elements before any thread gets a second chunk.
constexpr int64_t kTile = 2048, kGrid = 1024 * kTile;

TEST_F(CudaStats, ALongSampleGivesEachThreadSeveralChunks) {
  const Array values(uniform(2 * kGrid + 5, 1e6 - 1, 1e6 + 1), Element::kFloat32);
  const Array weights(some_weights(values.length()), Element::kUInt8);
  ASSERT_EQ(part_count_cuda(values.length()), kGrid / kTile);
  const Moments found = moments_of(values, weights.view());
  expect_exact(found, values.numbers(), weights.numbers());
  expect_whitened(values, {&found, 1}, found, DType::kFloat32, true, whiten);
}

#ifdef ASSAY_EMULATED
// The summary of the first block, which takes one tile in every kGrid elements. The views repeat
// each of those 1,024 times, so that they need not be stored.
Moments first_block(const std::vector<double>& values, const std::vector<double>& weights) {
  const int64_t tiles = std::ssize(values) / kTile;
  const auto spread = [&](const std::vector<double>& numbers) {
    return Strided{
        numbers.data(), Element::kFloat64, 3, {kTile, kGrid / kTile, tiles}, {1, 0, kTile}};
  };
  const emulator::ScopedSchedule one_block({.max_blocks = 1});
  return parts_of({tiles * kGrid, spread(values), spread(weights)})[0];
}

TEST_F(CudaStats, AThreadKeepsItsDigitsWhereverItsMeanMoves) {
  constexpr int64_t kLength = 200 * kTile;
  const std::vector<double> noise = uniform(kLength, -1, 1);
  const std::function<std::pair<double, double>(int64_t, double)> streams[] = {
      [](int64_t, double x) { return std::pair(1e12 + x, 1); },
      [](int64_t, double) { return std::pair(0.1, 1); },
      [](int64_t i, double x) { return std::pair(x + static_cast<double>(i), 1); },
      [](int64_t i, double x) { return std::pair(i < kTile ? 1e9 : x, 1); },
      [](int64_t i, double x) { return i < kTile ? std::pair(1e9, 0x1p-70) : std::pair(x, 1.0); },
      [](int64_t i, double x) { return std::pair(i < kLength / 2 ? 1e6 + x : x - 1e6, 1); },
      [](int64_t i, double x) {
        return i / kTile % 3 == 1 ? std::pair(1e6 + x, 2) : std::pair(double{NAN}, 0);
      }};
  for (const auto& stream : streams) {
    SCOPED_TRACE(&stream - streams);
    std::vector<double> values(kLength), weights(kLength);
    for (int64_t i = 0; i < kLength; ++i) std::tie(values[i], weights[i]) = stream(i, noise[i]);
    expect_exact(first_block(values, weights), values, weights);
  }
}

TEST_F(CudaStats, ASummaryIsOneLaunchAndOneRead) {
  const Array values(uniform(8 * kTile, 0, 1), Element::kFloat32);
  std::vector<Moments> parts(part_count_cuda(values.length()));
  const emulator::Meter meter(values.view().data, values.length() * 4);
  summarize_cuda({values.length(), values.view()}, parts.data(), nullptr);
  EXPECT_EQ(std::pair(meter.reads(), meter.launches), std::pair(1.0, 1));
}

TEST_F(CudaStats, AnInfinityInAnyChunkMakesTheMeanInfinite) {
  for (const int64_t tile : {0, 1, 2, 3}) {
    std::vector<double> values(4 * kTile, 1);
    values[tile * kTile + 9] = -HUGE_VAL;
    const Moments found = first_block(values, std::vector<double>(values.size(), 1));
    EXPECT_EQ(found.mean, -HUGE_VAL);
    EXPECT_TRUE(std::isnan(found.variance));
  }
}
#endif

TEST_F(CudaStats, MergesMorePartsThanThreads) {
  const std::vector<double> values = uniform(700, -5, 9);
  const std::vector<double> weights = some_weights(700);
  std::vector<Moments> parts(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (weights[i] != 0) parts[i] = {weights[i], values[i], 0};
  }
  expect_exact(merged(parts), values, weights);
}

TEST_F(CudaStats, WhitensIntoEveryDtypeByTheMergedParts) {
  const Array values(uniform(3 * 1001, -5, 9), Element::kFloat32, {.row = 1001});
  const Moments parts[] = {{2, 1, 8}, {}, {2, 3, 8}};
  const auto expect_all = [&] {
    for (const DType dtype : kDTypes) {
      expect_whitened(values, {parts, 3}, {4, 2, 9}, dtype, true, whiten);
      expect_whitened(values, {parts + 1, 1}, {}, dtype, false, whiten);
      expect_whitened(values, {parts, 3}, {4, 2, 9}, dtype, false, whiten);
    }
  };
  expect_all();
  in_another_order(expect_all);
}

}  // namespace
}  // namespace assay::stats
