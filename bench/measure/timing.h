#pragma once

#include <functional>

#include "bench/measure/device.h"

namespace assay::bench {

// The median of `calls` runs under Google Benchmark. `timed_call` returns its own time, so that it
// can leave out its preparation and use the GPU's clock.
double median_seconds(int calls, const std::function<double()>& timed_call);

// Two buffers, each well beyond the device's caches. It lives as long as the process does.
class MemoryProbe {
 public:
  static const MemoryProbe& of(const Device& device);

  // Fills the caches with other, clean, data.
  void flush_caches() const;

  // In bytes a second, measured now. A copy counts the bytes read and the bytes written.
  double read_bandwidth() const;
  double copy_bandwidth() const;

 private:
  explicit MemoryProbe(const Device& device);

  const Device& device_;
  at::Tensor source_, target_;
};

}  // namespace assay::bench
