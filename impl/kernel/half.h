#pragma once

#include <cstdint>
#include <cstring>

#include "assay/kernel/host_device.h"

namespace assay {

template <typename To, typename From>
ASSAY_HOST_DEVICE inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The two 16-bit formats, as storage only. Widening is exact; narrowing rounds to nearest even.
struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

ASSAY_HOST_DEVICE inline double widen(double value) { return value; }
ASSAY_HOST_DEVICE inline float widen(float value) { return value; }

ASSAY_HOST_DEVICE inline float widen(BFloat16 value) {
  return bit_cast<float>(uint32_t{value.bits} << 16);
}

ASSAY_HOST_DEVICE inline float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t magnitude = value.bits & 0x7FFFU;
  if (magnitude >= 0x7C00) return bit_cast<float>(sign | 0x7F800000 | magnitude << 13);
  if (magnitude >= 0x0400) return bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
  return bit_cast<float>(sign | bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
#endif
}

// The type in which arithmetic on T is done: double for double, and otherwise float.
template <typename T>
using Wide = decltype(widen(T{}));

template <typename T>
ASSAY_HOST_DEVICE inline T narrow(Wide<T> value) {
  return value;
}

template <>
ASSAY_HOST_DEVICE inline BFloat16 narrow<BFloat16>(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const auto bits = bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return {0x7FC0};
  return {static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
ASSAY_HOST_DEVICE inline Float16 narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  Float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  uint32_t half = 0;
  if (magnitude >= 0x47800000) {  // 2^16 or more, or NaN.
    half = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (magnitude >= 0x38800000) {  // Normal: 2^-14 or more.
    half = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  } else {  // Floats near 0.5 are 2^-24 apart, like subnormal halves, so the addition rounds.
    half = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - bit_cast<uint32_t>(0.5F);
  }
  return {static_cast<uint16_t>((bits >> 16 & 0x8000) | half)};
#endif
}

}  // namespace assay
