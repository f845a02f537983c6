#pragma once

// What one instruction works on: a float, a double, or two 16-bit values in one register.

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "assay/kernel/half.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define ASSAY_PACKED_PTX
#endif

namespace assay::cuda {

template <typename T, int kBytes = sizeof(T)>
struct Packet {
  static constexpr int kSize = 1;
  T value;

  __device__ static Packet of(const T* elements) { return {elements[0]}; }
  __device__ static Packet rounded(const T* values) { return {values[0]}; }
  __device__ T element(int) const { return value; }
  __device__ T wide(int) const { return value; }
};

template <typename T>
struct Packet<T, 2> {
  static constexpr int kSize = 2;
  static constexpr bool kBFloat16 = std::is_same_v<T, BFloat16>;
  uint32_t bits;  // Element 0 is the low half.

  __device__ static Packet of(const T* elements) {
    return {elements[0].bits | uint32_t{elements[1].bits} << 16};
  }

  __device__ static Packet rounded(const float* values) {
#ifdef ASSAY_PACKED_PTX
    uint32_t bits;
    if constexpr (kBFloat16) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(values[1]), "f"(values[0]));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(values[1]), "f"(values[0]));
    }
    return {bits};
#else
    const T elements[] = {narrow<T>(values[0]), narrow<T>(values[1])};
    return of(elements);
#endif
  }

  __device__ T element(int index) const { return {static_cast<uint16_t>(bits >> 16 * index)}; }

  __device__ float wide(int index) const {
    // Spelled out so that either half takes one instruction.
    if constexpr (kBFloat16) return __uint_as_float(index == 0 ? bits << 16 : bits & 0xFFFF0000);
    return widen(element(index));
  }
};

// Element by element, leaves the larger in `high` and the smaller in `low`. A NaN in either
// leaves NaN in `high`, and anything in `low`.
template <typename T>
__device__ __forceinline__ void sort_pair(Packet<T>& low, Packet<T>& high) {
  T lows[Packet<T>::kSize];
  T highs[Packet<T>::kSize];
  for (int i = 0; i < Packet<T>::kSize; ++i) {
    const bool swap = low.wide(i) > high.wide(i) || std::isnan(low.wide(i));
    lows[i] = swap ? high.element(i) : low.element(i);
    highs[i] = swap ? low.element(i) : high.element(i);
  }
  low = Packet<T>::of(lows);
  high = Packet<T>::of(highs);
}

#ifdef ASSAY_PACKED_PTX
__device__ __forceinline__ void sort_pair(Packet<BFloat16>& low, Packet<BFloat16>& high) {
  const uint32_t a = low.bits;
  const uint32_t b = high.bits;
  asm("min.bf16x2 %0, %1, %2;" : "=r"(low.bits) : "r"(a), "r"(b));
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(high.bits) : "r"(a), "r"(b));
}

__device__ __forceinline__ void sort_pair(Packet<Float16>& low, Packet<Float16>& high) {
  const uint32_t a = low.bits;
  const uint32_t b = high.bits;
  asm("min.f16x2 %0, %1, %2;" : "=r"(low.bits) : "r"(a), "r"(b));
  asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(high.bits) : "r"(a), "r"(b));
}

__device__ __forceinline__ void sort_pair(Packet<float>& low, Packet<float>& high) {
  const float a = low.value;
  const float b = high.value;
  low.value = fminf(a, b);
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(high.value) : "f"(a), "f"(b));
}
#endif

}  // namespace assay::cuda

#undef ASSAY_PACKED_PTX
