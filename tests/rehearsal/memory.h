#pragma once

#include <cstdint>
#include <functional>
#include <memory>

// The device's memory. The host faults on touching it, except inside a kernel.
namespace assay::rehearsal {

// As with Torch's CUDA allocator, a block is handed out again as soon as it is freed, but only on
// the stream that it was allocated on. Null if the device is full.
void* allocate(int64_t bytes);
void release(void* block);

struct Usage {
  int64_t capacity, now = 0, peak = 0;
};
Usage usage();
void reset_peak();

// Another address of the same bytes, which the host may touch.
void* host_address(const void* on_device);
void run_kernel(const std::function<void()>& kernel);

// Pinned host memory outlives its tensor while a copy still has its owner. Null for other memory.
void* allocate_pinned(int64_t bytes);
void release_pinned(void* block);
std::shared_ptr<void> pinned_owner(const void* address);

}  // namespace assay::rehearsal
