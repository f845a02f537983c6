// The CPU kernels, without Torch, on every Highway target that this machine can run.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <tuple>

#include "tests/impl/stats_samples.h"
#include "tests/impl/threads.h"

namespace assay::stats {
namespace {

Moments moments_of(const Array& values, const Strided& weights = {}) {
  std::vector<Moments> parts(part_count_cpu(values.length()), {NAN, NAN, NAN});
  summarize_cpu({values.length(), values.view(), weights}, parts.data());
  return merge_cpu({parts.data(), static_cast<int64_t>(parts.size())});
}

template <typename Body>
void on_every_target(const Body& body) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(CpuStats, ReadsEveryTypeOfValueAndWeight) {
  on_every_target([] {
    for (const int64_t length : {0, 1, 7, 1024, 1041}) {
      for (const Element value_type : kElements) {
        const Array values(uniform(length, 0, 200), value_type, {.skew = 1});
        expect_exact(moments_of(values), values.numbers(), std::vector<double>(length, 1));
        for (const Element weight_type : kElements) {
          const Array weights(some_weights(length), weight_type);
          expect_exact(moments_of(values, weights.view()), values.numbers(), weights.numbers());
        }
      }
    }
  });
}

TEST(CpuStats, KeepsASmallSpreadAboutALargeMeanAndIgnoresMaskedNaN) {
  std::vector<double> numbers = uniform(100'003, 1e6 - 1, 1e6 + 1);
  numbers[2] = NAN;
  numbers[50'000] = INFINITY;
  const Array values(numbers, Element::kFloat32);
  const Array weights(some_weights(values.length()), Element::kUInt8);
  on_every_target([&] {
    expect_exact(moments_of(values, weights.view()), values.numbers(), weights.numbers());
  });
}

TEST(CpuStats, BitsDependOnNeitherThreadsNorLayout) {
  const std::vector<double> numbers = uniform(37 * 2000, -5, 9);
  const auto bits = [&](Layout layout) {
    const Moments found = moments_of(Array(numbers, Element::kFloat64, layout));
    return std::tuple(found.count, found.mean, found.variance);
  };
  const auto first = bits({});
  for (const int count : {2, 3, 1}) {
    threads = count;
    EXPECT_EQ(bits({}), first);
    EXPECT_EQ(bits({.skew = 1, .step = 2}), first);
    EXPECT_EQ(bits({.row = 37}), first);
  }
}

TEST(CpuStats, WhitensIntoEveryDtypeWithOneRounding) {
  const Array values(uniform(17 * 1001, -5, 9), Element::kFloat32, {.row = 1001});
  on_every_target([&] {
    for (const Moments moments : {Moments{5, 2, 9}, Moments{}}) {
      for (const DType dtype : kDTypes) {
        for (const bool shift_mean : {true, false}) {
          expect_whitened(values, {&moments, 1}, moments, dtype, shift_mean, whiten_cpu);
        }
      }
    }
  });
}

}  // namespace
}  // namespace assay::stats
