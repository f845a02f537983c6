#include "device.h"

#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>
#include <string>

namespace assay {
namespace {

void check(const char* call, cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(error));
}

}  // namespace

void DeviceTest::SetUp() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  // The second is also what a machine with no driver at all gives.
  if (error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver) {
    GTEST_SKIP() << "needs a GPU: " << cudaGetErrorString(error);
  }
  check("cudaGetDeviceCount", error);
}

const void* DeviceCopies::of(const void* host, int64_t count, DType dtype) {
  return add(host, count * element_bytes(dtype), false);
}

void* DeviceCopies::of(void* host, int64_t count, DType dtype) {
  return add(host, count * element_bytes(dtype), true);
}

Rows DeviceCopies::of(Rows rows) {
  const int64_t starts = extent(rows.rank, rows.sizes, rows.strides);
  rows.data = of(rows.data, starts == 0 ? 0 : starts + (rows.length - 1) * rows.step, rows.dtype);
  return rows;
}

void DeviceCopies::copy_back() const {
  check("cudaDeviceSynchronize", cudaDeviceSynchronize());
  for (size_t index = 0; index < copies_.size(); ++index) {
    const Copy& copy = copies_[index];
    std::vector<std::byte> found(copy.sent.size());
    check("cudaMemcpy",
          cudaMemcpy(found.data(), copy.allocation.get(), found.size(), cudaMemcpyDeviceToHost));
    const size_t fixed = copy.destination == nullptr ? found.size() : copy.lead;
    EXPECT_EQ(std::memcmp(found.data(), copy.sent.data(), fixed), 0)
        << "a kernel wrote where it may not, in array " << index;
    if (copy.destination != nullptr) {
      std::memcpy(copy.destination, found.data() + copy.lead, found.size() - copy.lead);
    }
  }
}

void DeviceCopies::Free::operator()(std::byte* allocation) const {
  EXPECT_EQ(cudaFree(allocation), cudaSuccess);
}

void* DeviceCopies::add(const void* host, size_t bytes, bool written) {
  if (host == nullptr || bytes == 0) return nullptr;
  const size_t lead = reinterpret_cast<uintptr_t>(host) % 16;
  // All ones is a NaN in every dtype, so a read before the array shows too.
  std::vector<std::byte> sent(lead + bytes, std::byte{0xFF});
  std::memcpy(sent.data() + lead, host, bytes);
  void* allocation = nullptr;
  check("cudaMalloc", cudaMalloc(&allocation, sent.size()));
  std::unique_ptr<std::byte, Free> owner(static_cast<std::byte*>(allocation));
  check("cudaMemcpy", cudaMemcpy(allocation, sent.data(), sent.size(), cudaMemcpyHostToDevice));
  copies_.push_back(
      {std::move(owner), std::move(sent), lead, written ? const_cast<void*>(host) : nullptr});
  return static_cast<std::byte*>(allocation) + lead;
}

int64_t element_bytes(DType dtype) {
  return visit_dtype(dtype, []<typename T>(std::type_identity<T>) { return int64_t{sizeof(T)}; });
}

int64_t extent(int rank, const int64_t* sizes, const int64_t* strides) {
  int64_t last = 0;
  for (int dim = 0; dim < rank; ++dim) {
    if (sizes[dim] == 0) return 0;
    last += (sizes[dim] - 1) * strides[dim];
  }
  return last + 1;
}

}  // namespace assay
