#include "bench/worker/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <unistd.h>

#include "bench/protocol/clock.h"
#include "bench/worker/heap.h"

namespace assay::bench {

Device::Device(const Job& job, int rank) : backend_(job.options.backend) {
  const Options& options = job.options;
  const py::module_ devices = import("assay_worker.devices");
  device_ = at::Device(text_of(devices.attr("choose")(options.device, backend_)));
  if (backend_.empty()) backend_ = device_.is_cuda() ? "nccl" : "gloo";
  if (is_cpu()) return;
  // Under the user's torchrun, only a rank knows how many there are on its machine.
  const int ranks = job.external ? 1 : options.ranks;
  const auto [index, shared] =
      devices.attr("take")(type(), backend_, rank, ranks, options.share_gpu)
          .cast<std::pair<int, bool>>();
  device_.set_index(static_cast<at::DeviceIndex>(index));
  shared_ = shared;
  module_ = import("torch").attr("get_device_module")(device_);
  constexpr c10::EventFlag kWithTiming = c10::EventFlag::BACKEND_DEFAULT;
  events_.emplace(c10::Event(device_.type(), kWithTiming), c10::Event(device_.type(), kWithTiming));
  // The tolerances are for float32. cuDNN uses TF32 unless told not to, and in some images so does
  // cuBLAS.
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setAllowTF32CuBLAS(false);
}

std::optional<std::string> Device::gpu_name() const {
  if (!device_.is_cuda()) return std::nullopt;
  return text_of(module_.attr("get_device_name")());
}

std::optional<std::string> Device::gpu_state() const {
  return import("assay_worker.devices")
      .attr("gpu_state")(device_)
      .cast<std::optional<std::string>>();
}

void Device::synchronize() const {
  if (is_cpu()) return;
  const py::gil_scoped_release release;  // A callback on a stream may need it.
  at::accelerator::synchronizeDevice(device_.index());
}

void Device::delay(double seconds) const {
  constexpr double kCyclesPerSecond = 2e9;
  if (!is_cpu()) module_.attr("_sleep")(static_cast<std::int64_t>(seconds * kCyclesPerSecond));
}

double Device::seconds(const std::function<void()>& work) const {
  if (!events_) {
    const double start = now();
    work();
    return now() - start;
  }
  auto& [start, end] = *events_;
  const c10::Stream stream = at::accelerator::getCurrentStream(device_.index());
  start.record(stream);
  work();
  end.record(stream);
  synchronize();
  return start.elapsedTime(end) / 1000;
}

void Device::poison_allocations(bool on) const {
  // In this mode Torch fills every uninitialised tensor with NaN.
  if (!is_cpu()) at::globalContext().setDeterministicAlgorithms(on, /*warn_only=*/on);
}

std::int64_t Device::total_bytes() const {
  if (is_cpu()) return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  return c10::getDeviceAllocator(device_.type())->getMemoryInfo(device_.index()).second;
}

void Device::release_cached_memory() const {
  if (!is_cpu()) c10::getDeviceAllocator(device_.type())->emptyCache();
}

std::int64_t Device::large_allocations() const {
  if (is_cpu()) return large_heap_allocations();
  constexpr auto kLarge = static_cast<std::size_t>(c10::CachingAllocator::StatType::LARGE_POOL);
  const auto stats = c10::getDeviceAllocator(device_.type())->getDeviceStats(device_.index());
  return large_heap_allocations() + stats.allocation[kLarge].allocated;
}

PeakBytes Device::peak_bytes(const std::function<void()>& work) const {
  const auto on_host = [&] {
    const HeapWatch host;
    work();
    synchronize();
    return host.peak_bytes();
  };
  if (is_cpu()) return {on_host()};

  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device_.type());
  constexpr auto kAll = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const auto stats = [&] { return allocator.getDeviceStats(device_.index()); };
  // What the driver has handed out to others than Torch's allocator.
  const auto outside_torch = [&] {
    const auto [free, total] = allocator.getMemoryInfo(device_.index());
    return static_cast<std::int64_t>(total - free) - stats().reserved_bytes[kAll].current;
  };
  synchronize();
  allocator.resetPeakStats(device_.index());
  const std::int64_t allocated = stats().allocated_bytes[kAll].current, outside = outside_torch();
  PeakBytes peak{on_host()};
  peak.device = stats().allocated_bytes[kAll].peak - allocated;
  if (!shared_) peak.device += std::max<std::int64_t>(0, outside_torch() - outside);
  return peak;
}

}  // namespace assay::bench
