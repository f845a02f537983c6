#include "bench/worker/measure/timing.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <benchmark/benchmark.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "bench/report/report.h"
#include "bench/worker/measure/stream.h"
#include "bench/worker/threads.h"

namespace assay::bench {
namespace {

class Collector : public benchmark::BenchmarkReporter {
 public:
  double seconds = 0;

  bool ReportContext(const Context&) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    seconds = runs.at(0).real_accumulated_time;
  }
};

std::int64_t probe_bytes(const Device& device) {
  constexpr std::int64_t kLeast = 64 << 20, kOnGpu = 1 << 30;
  if (!device.is_cpu()) {
    return std::min<std::int64_t>(kOnGpu, std::bit_floor<std::uint64_t>(device.total_bytes() / 32));
  }
  std::int64_t bytes = kLeast;
  for (const auto& cache : benchmark::CPUInfo::Get().caches) {
    // With several sockets or core complexes, the threads reach several such caches.
    const int copies = std::max(1, at::get_num_threads() / std::max(1, cache.num_sharing));
    bytes = std::max(bytes, std::int64_t{3} * cache.size * copies);
  }
  return bytes / kStreamBlock * kStreamBlock;
}

// With a huge cache and few threads, whole buffers would take most of each round.
std::int64_t part_bytes(const Device& device) {
  constexpr std::int64_t kMostForAThread = 32 << 20;
  const std::int64_t bytes = probe_bytes(device);
  return device.is_cpu() ? std::min(bytes, kMostForAThread * at::get_num_threads()) : bytes;
}

std::int64_t bytes_before_a_block(const at::Tensor& memory) {
  const std::int64_t block = kStreamBlock;
  return -reinterpret_cast<std::intptr_t>(memory.data_ptr()) & (block - 1);
}

at::Tensor buffer(const Device& device) {
  const std::int64_t bytes = probe_bytes(device), block = kStreamBlock;
  at::Tensor memory =
      at::empty({bytes + block}, at::TensorOptions(at::kByte).device(device.torch()));
  memory = memory.narrow(0, bytes_before_a_block(memory), bytes);
  // The floor is the best that the machine can do, so it gets the best pages.
  if (device.is_cpu()) madvise(memory.data_ptr(), bytes, MADV_HUGEPAGE);
  return memory.view(at::kFloat).fill_(1);
}

// Calls body(first word, bytes) for each thread's share of a host buffer.
template <typename Body>
void by_share(const at::Tensor& memory, const Body& body) {
  in_parallel(memory.nbytes() / kStreamBlock, 1, [&](std::int64_t begin, std::int64_t end) {
    body(begin * kStreamBlock / sizeof(std::uint64_t), (end - begin) * kStreamBlock);
  });
}

std::uint64_t* words(const at::Tensor& memory) {
  return static_cast<std::uint64_t*>(memory.data_ptr());
}

void read_all(const at::Tensor& memory) {
  if (!memory.is_cpu()) return static_cast<void>(memory.sum());
  by_share(memory, [&](std::size_t first, std::size_t bytes) {
    std::uint64_t sum = stream_read(words(memory) + first, bytes);
    benchmark::DoNotOptimize(sum);
  });
}

void copy_all(const at::Tensor& from, const at::Tensor& to) {
  if (!from.is_cpu()) return static_cast<void>(to.copy_(from));
  by_share(from, [&](std::size_t first, std::size_t bytes) {
    stream_copy(words(from) + first, words(to) + first, bytes);
  });
}

// A stall would make the floor softer.
double probe_seconds(const std::function<double()>& probe) {
  return median({probe(), probe(), probe()});
}

}  // namespace

double mean_seconds(int calls, const std::function<double()>& timed_call) {
  std::exception_ptr failure;
  const auto round = [&](benchmark::State& state) {
    for ([[maybe_unused]] const auto iteration : state) {
      try {
        if (!failure) state.SetIterationTime(timed_call());
      } catch (...) {
        failure = std::current_exception();
      }
    }
  };
  benchmark::RegisterBenchmark("round", round)->UseManualTime()->Iterations(calls);
  Collector collector;
  benchmark::RunSpecifiedBenchmarks(&collector, "round");
  benchmark::ClearRegisteredBenchmarks();
  if (failure) std::rethrow_exception(failure);
  return collector.seconds / calls;
}

void evict(const at::Tensor& bytes) {
  const std::int64_t block = kStreamBlock, start = bytes_before_a_block(bytes);
  if (bytes.numel() < start + block) return;
  const at::Tensor pages = bytes.narrow(0, start, bytes.numel() - start);
  copy_all(pages, pages);
}

MemoryProbe::MemoryProbe(const Device& device)
    : device_(device),
      source_(buffer(device)),
      target_(buffer(device)),
      part_bytes_(part_bytes(device)) {}

MemoryProbe& MemoryProbe::of(const Device& device) {
  static MemoryProbe& probe = *new MemoryProbe(device);
  return probe;
}

void MemoryProbe::flush_caches() const { read_all(target_); }

std::pair<at::Tensor, at::Tensor> MemoryProbe::next_parts() {
  const std::int64_t length = part_bytes_ / source_.element_size();
  const std::int64_t start = next_part_++ % (source_.numel() / length) * length;
  if (start == 0) flush_caches();
  return {source_.narrow(0, start, length), target_.narrow(0, start, length)};
}

double MemoryProbe::read_bandwidth() {
  return part_bytes_ / probe_seconds([&] {
           const at::Tensor source = next_parts().first;
           return device_.seconds([&] { read_all(source); });
         });
}

double MemoryProbe::copy_bandwidth() {
  return 2 * part_bytes_ / probe_seconds([&] {
           const auto parts = next_parts();
           return device_.seconds([&] { copy_all(parts.first, parts.second); });
         });
}

double MemoryProbe::link_bandwidth() {
  // A link is far slower than the device's memory, so a part is enough.
  const at::Tensor target = target_.narrow(0, 0, target_.numel() / 8);
  if (!pinned_.defined()) pinned_ = target.cpu().pin_memory();
  return pinned_.nbytes() / probe_seconds([&] {
           return device_.seconds([&] { target.copy_(pinned_, /*non_blocking=*/true); });
         });
}

double MemoryProbe::new_page_bandwidth() {
  constexpr std::int64_t kPage = 4096, kHugePage = 2 << 20;
  const std::int64_t pages = 4 * at::get_num_threads(), bytes = pages * kHugePage;
  // A virtual machine's host may have taken free pages back, and then the first few are far slower.
  double least = HUGE_VAL;
  for (int trial = 0; trial < 8; ++trial) {
    void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    madvise(mapped, bytes, MADV_HUGEPAGE);
    const double seconds = device_.seconds([&] {
      in_parallel(bytes / kPage, 1, [&](std::int64_t begin, std::int64_t end) {
        for (; begin < end; ++begin) static_cast<volatile char*>(mapped)[begin * kPage] = 1;
      });
    });
    munmap(mapped, bytes);
    least = std::min(least, seconds);
  }
  return bytes / least;
}

double MemoryProbe::flops(at::ScalarType dtype) {
  const std::int64_t side = device_.torch().is_cuda() ? 4096 : 1024;
  const at::Tensor square = source_.new_ones({side, side}, dtype);
  at::Tensor product = square.mm(square);
  return 2.0 * side * side * side / probe_seconds([&] {
           return device_.seconds([&] { at::mm_out(product, square, square); });
         });
}

}  // namespace assay::bench
