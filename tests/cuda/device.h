#pragma once

// What lets one test run on a GPU and under the emulator, where ASSAY_EMULATED is defined.

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "assay/kernel/dtype.h"
#include "assay/kernel/rows.h"

#ifdef ASSAY_EMULATED
#include "emulator.h"
#endif

namespace assay {

// Skips its tests where there is no GPU.
class DeviceTest : public testing::Test {
 protected:
  void SetUp() override;
};

// Copies of host arrays in device memory. Each ends with its allocation, so that a sanitizer sees
// any access beyond it, and lies as far past a 16-byte boundary as its original. Any error from
// CUDA throws std::runtime_error.
class DeviceCopies {
 public:
  // Null where there is nothing to copy.
  template <typename T>
  T* of(T* host, int64_t count) {
    return static_cast<T*>(add(host, count * sizeof(T), !std::is_const_v<T>));
  }
  const void* of(const void* host, int64_t count, DType dtype);
  void* of(void* host, int64_t count, DType dtype);
  Rows of(Rows rows);

  // Waits for the kernels, and updates the originals that are not const. The test fails if any
  // other has changed on the device, or the bytes before an array have.
  void copy_back() const;

 private:
  struct Free {
    void operator()(std::byte* allocation) const;
  };
  struct Copy {
    std::unique_ptr<std::byte, Free> allocation;
    std::vector<std::byte> sent;  // The whole allocation.
    size_t lead;                  // Bytes before the array.
    void* destination;            // Null for a const original.
  };

  void* add(const void* host, size_t bytes, bool written);

  std::vector<Copy> copies_;
};

int64_t element_bytes(DType dtype);

// How many elements a strided array spans, from its first to its last.
int64_t extent(int rank, const int64_t* sizes, const int64_t* strides);

// Calls `body` with threads taking their turns in another order. A GPU chooses its own, so there
// this is just another run.
template <typename Body>
auto in_another_order(const Body& body) {
#ifdef ASSAY_EMULATED
  const emulator::ScopedSchedule schedule({emulator::Order::kDescending});
#endif
  return body();
}

}  // namespace assay
