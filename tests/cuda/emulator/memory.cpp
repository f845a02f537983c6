// Device memory, which AddressSanitizer lets only kernels and cudaMemcpy touch.

#include <cstdlib>
#include <map>

#include "cuda_runtime.h"

// Declared here, because clang-tidy has no copy of the sanitizer's headers.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void __asan_poison_memory_region(const volatile void* begin, size_t bytes);
extern "C" void __asan_unpoison_memory_region(const volatile void* begin, size_t bytes);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace {

using Allocations = std::map<const char*, size_t>;

void set_accessible(const Allocations::value_type& allocation, bool accessible) {
  const auto [begin, bytes] = allocation;
  accessible ? __asan_unpoison_memory_region(begin, bytes)
             : __asan_poison_memory_region(begin, bytes);
}

Allocations& allocations() {
  static Allocations all;
  return all;
}

// The allocation that holds all these bytes, or null.
const Allocations::value_type* holder_of(const void* address, size_t bytes) {
  const auto* first = static_cast<const char*>(address);
  auto found = allocations().upper_bound(first);
  if (found == allocations().begin()) return nullptr;
  --found;
  return first + bytes <= found->first + found->second ? &*found : nullptr;
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  assay::emulator::grid_watcher = [](bool running) {
    for (const auto& allocation : allocations()) set_accessible(allocation, running);
  };
  if (posix_memalign(pointer, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  set_accessible(*allocations().emplace(static_cast<char*>(*pointer), bytes).first, false);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (allocations().erase(static_cast<char*>(pointer)) == 0) return cudaErrorInvalidValue;
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const bool to_device = kind == cudaMemcpyHostToDevice;
  const auto* device = holder_of(to_device ? to : from, bytes);
  if (device == nullptr || holder_of(to_device ? from : to, 1) != nullptr) {
    return cudaErrorInvalidValue;
  }
  set_accessible(*device, true);
  std::memcpy(to, from, bytes);
  set_accessible(*device, false);
  return cudaSuccess;
}
