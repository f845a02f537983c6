#include "bench/worker/measure/layout.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <set>

namespace assay::bench {
namespace {

TEST(HeapShuffle, MovesATemporaryFromCallToCall) {
  HeapShuffle heap;
  std::set<std::uintptr_t> places;
  for (int call = 0; call < 100; ++call) {
    heap.shuffle();
    const std::vector<float> temporary(150'000);
    places.insert(reinterpret_cast<std::uintptr_t>(temporary.data()));
  }
  EXPECT_GT(places.size(), 80);
}

}  // namespace
}  // namespace assay::bench
