#pragma once

// Stands in for the toolkit's header of this name: the part of it that the kernels use.

#include <math.h>

#include <bit>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <utility>

#include "emulator.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // One block runs at a time.

struct dim3 {
  constexpr dim3(unsigned x = 1) noexcept : x(x) {}
  unsigned x;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// UBSan enforces these alignments, as a GPU does.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// Launches

using cudaStream_t = struct CUstream_st*;
enum cudaError_t : uint8_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoDevice = 100
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInvalidValue) return "invalid argument";
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error == cudaSuccess ? "no error" : "invalid configuration argument";
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  const unsigned blocks = config->gridDim.x;
  const unsigned threads = config->blockDim.x;
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  assay::emulator::launcher(config->stream, [=, ... copies = Parameters(arguments)] {
    assay::emulator::run_grid(blocks, threads, [&] { kernel(copies...); });
  });
  return cudaSuccess;
}

// The device and its memory. memory.cpp has the last three, and needs AddressSanitizer.

inline cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

enum cudaStreamCaptureStatus : uint8_t { cudaStreamCaptureStatusNone };

inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

enum cudaMemcpyKind : uint8_t { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost = 2 };

cudaError_t cudaMalloc(void** pointer, size_t bytes);
cudaError_t cudaFree(void* pointer);
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);

// Meeting points

inline void __syncthreads(int line = __builtin_LINE()) { assay::emulator::meet_block(line); }

inline void __syncwarp(unsigned mask = ~0U, int line = __builtin_LINE()) {
  assay::emulator::meet_warp(mask, 0, line);
}

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane, int line = __builtin_LINE()) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  assay::emulator::meet_warp(mask, bits, line);
  bits = assay::emulator::exchanged[lane % assay::emulator::kLanes];
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned lane_mask, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_mask, line);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % assay::emulator::kLanes;
  return __shfl_sync(mask, value, lane + delta < assay::emulator::kLanes ? lane + delta : lane,
                     line);
}

inline unsigned __ballot_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  assay::emulator::meet_warp(mask, predicate != 0, line);
  const auto& votes = assay::emulator::exchanged;
  unsigned ballot = 0;
  for (int lane = 0; lane < assay::emulator::kLanes; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

// Memory. Fibres switch only at meeting points, so every access is atomic and ordered.

inline void __threadfence() {}

// Integers only: a floating-point atomic would make a result depend on the schedule.
template <std::integral T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address + value);
}

inline unsigned atomicOr(unsigned* address, unsigned bits) {
  return std::exchange(*address, *address | bits);
}

template <class T>
T __ldg(const T* address) {
  if (auto* meter = assay::emulator::meter) meter->access(address, sizeof(T), false);
  return *address;
}

template <class T>
T __ldca(const T* address) {
  return __ldg(address);
}

template <class T>
void __stwb(T* address, T value) {
  if (auto* meter = assay::emulator::meter) meter->access(address, sizeof(T), true);
  *address = value;
}

// Arithmetic

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((uint64_t{high} << 32 | low) >> (shift % 32));
}

inline int __popc(unsigned bits) { return std::popcount(bits); }

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
