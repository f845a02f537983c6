#pragma once

#include <cstdint>

// heap.cpp replaces malloc and its kin for the whole process, so these see every allocation:
// Torch's, the standard library's, and a kernel's own scratch space.
namespace assay::bench {

// glibc adapts when it maps memory and when it gives it back, so whether a call pays for page
// faults depends on all that ran before. This fixes both where a long job ends up: blocks of up to
// 32 MiB are reused, and larger ones are always new.
void steady_the_heap();

// How many blocks of 64 KiB or more have been allocated.
std::int64_t large_heap_allocations();

// While one exists, new memory is filled with bytes that read as NaN in every float dtype.
class HeapPoison {
 public:
  HeapPoison();
  HeapPoison(const HeapPoison&) = delete;
  HeapPoison& operator=(const HeapPoison&) = delete;
  ~HeapPoison();
};

// Follows the host memory in use, from its construction on. Only one may exist at a time.
class HeapWatch {
 public:
  HeapWatch();
  HeapWatch(const HeapWatch&) = delete;
  HeapWatch& operator=(const HeapWatch&) = delete;
  ~HeapWatch();

  // The most bytes in use at once, above those at the start. Memory that was mapped without malloc
  // shows in the resident set, which counts where it grew by clearly more than the heap.
  std::int64_t peak_bytes() const;

  static void ignore_this_thread();

 private:
  std::int64_t resident_before_;
};

}  // namespace assay::bench
