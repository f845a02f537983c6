#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "bench/supervise/job.h"
#include "bench/worker/python.h"

namespace assay::bench {

struct PeakBytes {
  std::int64_t host = 0;
  std::int64_t device = 0;
};

// The CPU or the GPU that this rank works on. It reaches CUDA through Torch's Python interface, so
// the harness is the same program with and without a toolkit.
class Device {
 public:
  // Throws InputError if the machine lacks what the job asks for. On a GPU, it makes a stream other
  // than the default the current one.
  Device(const Job& job, int rank);

  bool is_cuda() const { return static_cast<bool>(cuda_); }
  std::string type() const { return is_cuda() ? "cuda" : "cpu"; }
  const std::string& backend() const { return backend_; }
  bool is_shared() const { return shared_; }
  const py::object& torch() const { return device_; }
  std::optional<std::string> gpu_name() const;
  // Clocks, temperature and the reasons for throttling, as nvidia-smi gives them.
  std::optional<std::string> gpu_state() const;

  void synchronize() const;
  // For GPU memory. HeapPoison does the same for the host's.
  void poison_allocations(bool on) const;

  double seconds(const std::function<void()>& work) const;
  PeakBytes peak_bytes(const std::function<void()>& work) const;

 private:
  py::object cuda_, device_;
  std::string backend_;
  bool shared_ = false;
};

}  // namespace assay::bench
