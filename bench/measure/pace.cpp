#include "bench/measure/pace.h"

#include <benchmark/benchmark.h>

#include <array>
#include <chrono>
#include <cmath>

#include "assay/kernel/parallel.h"
#include "bench/measure/stream.h"

namespace assay::bench {
namespace {

constexpr std::size_t kHalfWords = kPaceBytes / 2 / sizeof(std::uint64_t);

void on_each_thread(void (*job)()) {
  parallel_for(thread_count(), 1, [&](std::int64_t, std::int64_t) { job(); });
}

// Each address depends on the load before it.
void miss_the_cache(const std::uint64_t* words) {
  std::uint64_t state = 1;
  for (std::uint64_t step = 0; step < 300; ++step) {
    state = state * 6364136223846793005U + words[(state >> 33) % kHalfWords] + step;
  }
  benchmark::DoNotOptimize(state);
}

void read_briefly(const std::uint64_t* words) {
  constexpr std::size_t kBlockWords = kStreamBlock / sizeof *words;
  parallel_for(kHalfWords / kBlockWords, 1, [&](std::int64_t begin, std::int64_t end) {
    benchmark::DoNotOptimize(
        stream_read(words + begin * kBlockWords, (end - begin) * kStreamBlock));
  });
}

// Independent chains, so that it is slowed by whatever shares the core.
void mix_integers() {
  std::array<std::uint64_t, 6> chains{1, 2, 3, 4, 5, 6};
  for (std::uint64_t step = 0; step < 40'000; ++step) {
#pragma GCC unroll 6
    for (std::uint64_t& chain : chains) {
      chain = (chain ^ (chain >> 7)) + step;
      asm volatile("" : "+r"(chain));
    }
  }
}

}  // namespace

double pace_seconds(const std::uint64_t* cold, double flush_seconds) {
  double logs = std::log(flush_seconds), jobs = 1;
  const auto time = [&](const auto& job) {
    const auto start = std::chrono::steady_clock::now();
    job();
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    logs += std::log(spent.count());
    ++jobs;
  };
  time([&] { miss_the_cache(cold); });
  if (thread_count() > 1) {
    on_each_thread([] {});  // Whether they were asleep is up to the contender, so it is not timed.
    time([] {
      for (int meeting = 0; meeting < 12; ++meeting) on_each_thread([] {});
    });
  }
  time([] { on_each_thread([] { benchmark::DoNotOptimize(multiply_and_add(45'000)); }); });
  time([] { on_each_thread(mix_integers); });
  time([&] { read_briefly(cold + kHalfWords); });
  return std::exp(logs / jobs);
}

}  // namespace assay::bench
