#include "bench/worker/heap.h"

#include <malloc.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <string>

extern "C" {
void* __libc_malloc(std::size_t size);
void* __libc_calloc(std::size_t count, std::size_t size);
void* __libc_realloc(void* block, std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);
void __libc_free(void* block);
}

namespace assay::bench {
namespace {

// Huge pages and thread stacks make the resident set this much coarser than the heap.
constexpr std::int64_t kResidentSlack = 6 << 20;

constexpr std::size_t kLargeBytes = 64 << 10;

std::atomic<bool> poisoning{false}, watching{false};
std::atomic<std::int64_t> in_use{0}, peak{0}, large{0};
// Any other model would call malloc.
[[gnu::tls_model("initial-exec")]] thread_local bool ignored = false;

void count(void* block, int sign) {
  if (!watching.load(std::memory_order_relaxed) || ignored) return;
  const std::int64_t bytes = sign * static_cast<std::int64_t>(malloc_usable_size(block));
  const std::int64_t now = in_use += bytes;
  for (std::int64_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) {
  }
}

void* hand_out(void* block, std::size_t uninitialised) {
  if (block == nullptr) return nullptr;
  if (poisoning.load(std::memory_order_relaxed)) std::memset(block, 0xff, uninitialised);
  if (malloc_usable_size(block) >= kLargeBytes) ++large;
  count(block, 1);
  return block;
}

std::int64_t status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stoll(line.substr(field.size())) * 1024;
  }
  return 0;
}

}  // namespace

void steady_the_heap() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

std::int64_t large_heap_allocations() { return large; }

HeapPoison::HeapPoison() { poisoning = true; }

HeapPoison::~HeapPoison() { poisoning = false; }

HeapWatch::HeapWatch() {
  std::ofstream("/proc/self/clear_refs") << "5";  // Resets the peak of the resident set.
  resident_before_ = status_bytes("VmHWM:");
  in_use = peak = 0;
  watching = true;
}

HeapWatch::~HeapWatch() { watching = false; }

std::int64_t HeapWatch::peak_bytes() const {
  const std::int64_t heap = peak;
  const std::int64_t resident = status_bytes("VmHWM:") - resident_before_;
  return resident > heap + kResidentSlack ? resident : heap;
}

void HeapWatch::ignore_this_thread() { ignored = true; }

}  // namespace assay::bench

extern "C" {

using assay::bench::count;
using assay::bench::hand_out;

void* malloc(std::size_t size) noexcept { return hand_out(__libc_malloc(size), size); }

void* calloc(std::size_t items, std::size_t size) noexcept {
  return hand_out(__libc_calloc(items, size), 0);
}

void* realloc(void* block, std::size_t size) noexcept {
  count(block, -1);
  void* moved = __libc_realloc(block, size);
  if (moved == nullptr && size != 0) count(block, 1);
  return hand_out(moved, 0);
}

void* memalign(std::size_t alignment, std::size_t size) noexcept {
  return hand_out(__libc_memalign(alignment, size), size);
}

void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  return memalign(alignment, size);
}

int posix_memalign(void** out, std::size_t alignment, std::size_t size) noexcept {
  if (alignment < sizeof(void*) || (alignment & (alignment - 1)) != 0) return EINVAL;
  void* block = memalign(alignment, size);
  if (block == nullptr) return ENOMEM;
  *out = block;
  return 0;
}

void free(void* block) noexcept {
  count(block, -1);
  __libc_free(block);
}
}
