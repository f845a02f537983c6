#pragma once

// 16-byte loads and stores on arrays of any length and alignment. No byte outside the array is
// touched. Indices count elements, and may lie outside the array on either side.

#include <cuda_runtime.h>

#include <cstdint>

#include "assay/cuda/packet.cuh"

namespace assay::cuda {

inline constexpr int kVectorBytes = 16;

template <typename T>
struct Vector {
  static constexpr int kSize = kVectorBytes / sizeof(T);
  static constexpr int kPackets = kSize / Packet<T>::kSize;
  Packet<T> packets[kPackets];

  __device__ T element(int index) const {
    return packets[index / Packet<T>::kSize].element(index % Packet<T>::kSize);
  }
};

// How many elements `data[index]` lies past a 16-byte boundary.
template <typename T>
__device__ __forceinline__ int skew(const T* data, int64_t index = 0) {
  return static_cast<int>((reinterpret_cast<uintptr_t>(data) / sizeof(T) + index) %
                          Vector<T>::kSize);
}

// Whether anything writes an array while the kernel runs. Loads of a constant one take the
// read-only path, whose result is undefined for any other.
enum class Source : uint8_t { kConstant, kWritten };

// Reads vectors that start at `origin` plus a multiple of the vector size. The caller chooses the
// origin, not the address, so which thread gets which element does not depend on alignment or
// stride, and nor do the bits of a sum.
template <typename T, Source kSource = Source::kConstant>
class VectorReader {
 public:
  // Elements are `step` apart. Those outside [0, length) read as `fill`.
  __device__ VectorReader(const T* data, int64_t length, int64_t step, int64_t origin, T fill)
      : data_(data), length_(length), step_(step), skew_(skew(data, origin)), fill_(fill) {}

  // Reads the vectors at first, first + kSpacing, and so on. Away from the ends of a contiguous
  // array, all the loads are in flight before the first is used.
  template <int kSpacing, int kCount>
  __device__ __forceinline__ void read(int64_t first, Vector<T> (&vectors)[kCount]) const {
    static_assert(kSpacing % kSize == 0);
    if (!can_load(first, first + (kCount - 1) * kSpacing)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) vectors[i] = read(first + i * kSpacing);
    } else if (skew_ == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) vectors[i] = load_aligned(data_ + first + i * kSpacing);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) vectors[i] = load_skewed(data_ + first + i * kSpacing);
    }
  }

  __device__ __forceinline__ Vector<T> read(int64_t first) const {
    if (first >= length_) return build([&](int) { return fill_; });
    if (!can_load(first, first)) return gather(first);
    return skew_ == 0 ? load_aligned(data_ + first) : load_skewed(data_ + first);
  }

 private:
  static constexpr int kSize = Vector<T>::kSize;

  // Whether the aligned vectors that hold those from `first` to `last` lie inside the array.
  __device__ bool can_load(int64_t first, int64_t last) const {
    return step_ == 1 && first >= skew_ &&
           last + (skew_ == 0 ? kSize : 2 * kSize - skew_) <= length_;
  }

  __device__ static uint4 load(const uint4* address) {
    return kSource == Source::kConstant ? __ldg(address) : __ldca(address);
  }

  __device__ static Vector<T> load_aligned(const T* address) {
    return bit_cast<Vector<T>>(load(reinterpret_cast<const uint4*>(address)));
  }

  // Cuts the vector out of two aligned ones. The second is the next lane's first, so it costs no
  // more memory traffic. Selects keep the words in registers, where an index would not.
  __device__ Vector<T> load_skewed(const T* address) const {
    const auto* aligned = reinterpret_cast<const uint4*>(address - skew_);
    const uint4 low = load(aligned);
    const uint4 high = load(aligned + 1);
    uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    const unsigned bytes = skew_ * sizeof(T);
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = (bytes & 8) != 0 ? words[i + 2] : words[i];
    if constexpr (sizeof(T) <= 4) {
#pragma unroll
      for (int i = 0; i < 5; ++i) words[i] = (bytes & 4) != 0 ? words[i + 1] : words[i];
    }
    if constexpr (sizeof(T) <= 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], bytes % 4 * 8);
    }
    return bit_cast<Vector<T>>(uint4{words[0], words[1], words[2], words[3]});
  }

  __device__ Vector<T> gather(int64_t first) const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
    // Or nvcc keeps every element's address in registers throughout the caller's loop.
    asm volatile("" : "+l"(first));
#endif
    return build([&](int i) {
      const int64_t index = first + i;
      return index >= 0 && index < length_ ? data_[index * step_] : fill_;
    });
  }

  template <typename Element>
  __device__ static Vector<T> build(Element element) {
    T elements[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) elements[i] = element(i);
    Vector<T> vector;
#pragma unroll
    for (int i = 0; i < Vector<T>::kPackets; ++i) {
      vector.packets[i] = Packet<T>::of(elements + i * Packet<T>::kSize);
    }
    return vector;
  }

  const T* data_;
  int64_t length_;
  int64_t step_;
  int skew_;
  T fill_;
};

// Writes a contiguous array in vectors that start at origin() plus a multiple of the vector size.
// Give a reader the same origin to map one array to another of a different alignment.
template <typename T>
class VectorWriter {
 public:
  __device__ VectorWriter(T* data, int64_t length) : data_(data), length_(length) {}

  // The last aligned index that is not positive.
  __device__ int origin() const { return -skew(data_); }

  // Writes the vectors at first, first + kSpacing, and so on.
  template <int kSpacing, int kCount>
  __device__ __forceinline__ void write(int64_t first, const Vector<T> (&vectors)[kCount]) const {
    static_assert(kSpacing % kSize == 0);
    if (can_store(first, first + (kCount - 1) * kSpacing)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) store(data_ + first + i * kSpacing, vectors[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) write(first + i * kSpacing, vectors[i]);
    }
  }

  // Elements outside [0, length) are dropped.
  __device__ __forceinline__ void write(int64_t first, const Vector<T>& vector) const {
    if (can_store(first, first)) {
      store(data_ + first, vector);
    } else if (first < length_) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (first + i >= 0 && first + i < length_) data_[first + i] = vector.element(i);
      }
    }
  }

 private:
  static constexpr int kSize = Vector<T>::kSize;

  __device__ bool can_store(int64_t first, int64_t last) const {
    return first >= 0 && last + kSize <= length_;
  }

  // nvcc splits some plain assignments into four stores.
  __device__ static void store(T* address, const Vector<T>& vector) {
    __stwb(reinterpret_cast<uint4*>(address), bit_cast<uint4>(vector));
  }

  T* data_;
  int64_t length_;
};

}  // namespace assay::cuda
