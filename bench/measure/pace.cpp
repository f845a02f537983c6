#include "bench/measure/pace.h"

#include <benchmark/benchmark.h>

#include <array>
#include <chrono>
#include <cmath>
#include <thread>
#include <utility>

#include "assay/kernel/parallel.h"
#include "bench/measure/stream.h"

namespace assay::bench {
namespace {

struct Seconds {
  double caller, slowest;
};

// Calls job(the thread's number) on every thread. The calling thread is the first.
template <typename Job>
Seconds on_each_thread(const Job& job) {
  const auto now = [start = std::chrono::steady_clock::now()] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  double caller = 0;
  parallel_for(thread_count(), 1, [&](std::int64_t thread, std::int64_t) {
    job(thread);
    if (thread == 0) caller = now();
  });
  return {caller, now()};
}

void load_and_store(std::int64_t) {
  alignas(64) std::array<volatile std::uint64_t, 1024> words{};
  for (int pass = 0; pass < 200; ++pass) {
#pragma GCC unroll 8
    for (volatile std::uint64_t& word : words) word = word + 1;
  }
}

// Independent chains, so that it needs the whole core.
void mix_integers(std::int64_t) {
  std::array<std::uint64_t, 6> chains{1, 2, 3, 4, 5, 6};
  for (std::uint64_t step = 0; step < 30'000; ++step) {
#pragma GCC unroll 6
    for (std::uint64_t& chain : chains) {
      chain = (chain ^ (chain >> 7)) + step;
      asm volatile("" : "+r"(chain));
    }
  }
}

Seconds scalars() {
  on_each_thread([](std::int64_t) {});  // Whether they were asleep is up to the contender.
  const Seconds a = on_each_thread(load_and_store), b = on_each_thread(mix_integers);
  return {std::sqrt(a.caller * b.caller), std::sqrt(a.slowest * b.slowest)};
}

double vectors() {
  const auto job = [](std::int64_t) { benchmark::DoNotOptimize(multiply_and_add(25'000)); };
  on_each_thread(job);  // So is whether the vector units were.
  return on_each_thread(job).slowest;
}

// Writes to each cache line.
double fetch(std::vector<std::uint64_t> words) {
  const auto job = [&](std::int64_t thread) {
    if (thread != 0) return;
    for (std::size_t i = 0; i < words.size(); i += 8) ++words[i];
    benchmark::DoNotOptimize(words.data());
  };
  return on_each_thread(job).caller;
}

double exchange() {
  struct alignas(64) Line {
    int writes = 0;
  };
  static std::vector<std::array<Line, 2048>> blocks;
  blocks.resize(thread_count());
  const auto pass_on = [](std::size_t turn) {
    return on_each_thread([turn](std::int64_t thread) {
      for (Line& line : blocks[(thread + turn) % blocks.size()]) ++line.writes;
    });
  };
  pass_on(0);  // From memory.
  double seconds = 0;
  for (std::size_t turn = 1; turn <= 8; ++turn) seconds += pass_on(turn).slowest;
  return seconds;
}

}  // namespace

// A new block each time: one that stayed put would be quick or slow for the whole process.
void PaceWatch::before_flush() { flushed_ = std::vector<std::uint64_t>(1 << 18); }

// No vectors here: some processors lower their clock for them, and the call would pay for that.
void PaceWatch::before_call() {
  const Seconds before = scalars();
  caller_before_ = before.caller;
  slowest_before_ = before.slowest;
}

void PaceWatch::after_call() {
  const Seconds after = scalars();
  calls_["scalar"].push_back(std::sqrt(caller_before_ * after.caller));
  calls_["vector"].push_back(vectors());
  if (!flushed_.empty()) calls_["memory"].push_back(fetch(std::exchange(flushed_, {})));
  if (thread_count() == 1) return;
  calls_["slowest"].push_back(std::sqrt(slowest_before_ * after.slowest));
  calls_["exchange"].push_back(exchange());
}

void PaceWatch::add_round_to(Paces& paces) const {
  for (const auto& [job, seconds] : calls_) paces[job].push_back(std::ceil(median(seconds) * 1e9));
}

void give_up_the_cores() { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }

}  // namespace assay::bench
