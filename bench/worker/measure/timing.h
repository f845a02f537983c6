#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "bench/worker/device.h"

namespace assay::bench {

// The mean of `calls` runs under Google Benchmark. `timed_call` returns its own time, so that it
// can leave out its preparation and use the GPU's clock.
double mean_seconds(int calls, const std::function<double()>& timed_call);

// Sends the whole pages of a host buffer from the caches to memory, and leaves all else there.
void evict(const at::Tensor& bytes);

// Two buffers, each well beyond the device's caches. It lives as long as the process does.
class MemoryProbe {
 public:
  static MemoryProbe& of(const Device& device);

  // Fills the caches with other, clean, data.
  void flush_caches() const;

  // In bytes a second, measured now. A copy counts the bytes read and the bytes written.
  double read_bandwidth();
  double copy_bandwidth();
  // From pinned host memory to an accelerator.
  double link_bandwidth();
  // At which the host hands out pages that are touched for the first time.
  double new_page_bandwidth();
  // A second, in one large matrix product.
  double flops(at::ScalarType dtype);

 private:
  explicit MemoryProbe(const Device& device);

  // The same part of each buffer. That of the source has not been read since the last flush.
  std::pair<at::Tensor, at::Tensor> next_parts();

  const Device& device_;
  at::Tensor source_, target_, pinned_;
  std::int64_t part_bytes_, next_part_ = 0;
};

}  // namespace assay::bench
