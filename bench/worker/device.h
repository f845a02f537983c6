#pragma once

#include <c10/core/Event.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "bench/protocol/job.h"
#include "bench/worker/python.h"

namespace assay::bench {

struct PeakBytes {
  std::int64_t host = 0;
  std::int64_t device = 0;
};

// The CPU, or Torch's accelerator, on which this rank works. The harness waits for a device, times
// it and counts its memory only through this class, which needs no vendor's toolkit.
class Device {
 public:
  // Throws InputError if the machine lacks what the job asks for. On an accelerator, it makes a
  // stream other than the default the current one.
  Device(const Job& job, int rank);

  const at::Device& torch() const { return device_; }
  bool is_cpu() const { return device_.is_cpu(); }
  std::string type() const { return c10::DeviceTypeName(device_.type(), /*lower_case=*/true); }
  // The one of the catalog's two devices whose rules it follows.
  std::string kind() const { return is_cpu() ? "cpu" : "cuda"; }
  const std::string& backend() const { return backend_; }
  bool is_shared() const { return shared_; }
  std::optional<std::string> gpu_name() const;
  // Clocks, temperature and the reasons for throttling, as nvidia-smi gives them.
  std::optional<std::string> gpu_state() const;

  // After a fault on the device, such as an illegal access, it throws for the process's whole life.
  void synchronize() const;
  // Holds the current stream back for about this long. The host goes on.
  void delay(double seconds) const;
  // From where the current stream stands now until it has done the work.
  double seconds(const std::function<void()>& work) const;

  // For the accelerator's memory. HeapPoison does the same for the host's.
  void poison_allocations(bool on) const;
  std::int64_t total_bytes() const;
  void release_cached_memory() const;
  // So far: the host's of 64 KiB or more, and the device's of over 1 MiB.
  std::int64_t large_allocations() const;
  PeakBytes peak_bytes(const std::function<void()>& work) const;

 private:
  at::Device device_ = at::kCPU;
  py::object module_;  // Such as torch.cuda.
  mutable std::optional<std::pair<c10::Event, c10::Event>> events_;
  std::string backend_;
  bool shared_ = false;
};

}  // namespace assay::bench
