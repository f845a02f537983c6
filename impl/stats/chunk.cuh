#pragma once

// Reads eight neighbouring elements of a Strided of any type. Loading and widening are separate
// steps, so that a kernel can have the loads of several tensors in flight before it waits for one.

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

#include "assay/stats/strided.h"

namespace assay::stats {

inline constexpr int kChunk = 8;

// Walks through a Strided in row-major order. It divides only when it is made. Every loop has a
// constant trip count and no early exit, since an index known only at run time would move the
// kernel's parameters to local memory.
class Cursor {
 public:
  __device__ __forceinline__ Cursor(const Strided& of, int64_t index) : of_(of) {
#pragma unroll
    for (int dim = 0; dim < kRank; ++dim) {
      int64_t outer = 0;
      if (dim < kRank - 1 && dim < of.rank - 1) outer = index / of.sizes[dim];
      place_[dim] = index - outer * of.sizes[dim];
      offset_ += place_[dim] * of.strides[dim];
      index = outer;
    }
  }

  __device__ int64_t offset() const { return offset_; }

  // Whether the next `count` elements are side by side in memory.
  __device__ bool is_dense(int count) const {
    return of_.strides[0] == 1 && place_[0] + count <= of_.sizes[0];
  }

  template <int kDim = 0>
  __device__ __forceinline__ void advance() {
    offset_ += of_.strides[kDim];
    if constexpr (kDim < kRank - 1) {
      if (++place_[kDim] != of_.sizes[kDim]) return;
      place_[kDim] = 0;
      offset_ -= of_.sizes[kDim] * of_.strides[kDim];
      advance<kDim + 1>();
    }
  }

 private:
  static constexpr int kRank = Strided::kMaxRank;

  const Strided& of_;
  int64_t place_[kRank];
  int64_t offset_ = 0;
};

// A tensor, with what the host can work out once for all its chunks.
struct Chunked {
  Chunked(const Strided& view, int64_t length) : view(view), length(length) {
    visit_element(view.element, [&]<typename T>(T) { width = sizeof(T); });
    if (view.rank == 1 && view.strides[0] == 1 && is_aligned(view.data)) {
      dense_length = length / kChunk * kChunk;
    }
  }

  __host__ __device__ bool is_aligned(const void* chunk) const {
    return (reinterpret_cast<uintptr_t>(chunk) & (width == 1 ? 7 : 15)) == 0;
  }

  __device__ const char* address(int64_t offset) const {
    return static_cast<const char*>(view.data) + offset * width;
  }

  Strided view;
  int64_t length;
  int64_t dense_length = 0;  // Up to here, chunks are whole and aligned, and need no Cursor.
  int width = 0;             // Of an element, in bytes.
};

// The elements from `first` on, as they are stored. Those beyond the tensor read as 0.
class Chunk {
 public:
  __device__ __forceinline__ Chunk(const Chunked& from, int64_t first)
      : element_(from.view.element) {
    int64_t offset = first;
    if (first >= from.dense_length) {
      const Cursor cursor(from.view, first);
      offset = cursor.offset();
      if (!cursor.is_dense(kChunk) || !from.is_aligned(from.address(offset))) {
        gather(from, cursor, from.length - first);
        return;
      }
    }
    load(from.address(offset), from.width);
  }

  __device__ __forceinline__ void widen(double (&to)[kChunk]) const {
    visit_element(element_, [&]<typename T>(T) {
      T elements[kChunk];
      memcpy(elements, vectors_, sizeof(elements));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) to[i] = to_double(elements[i]);
    });
  }

 private:
  static constexpr int kVectors = kChunk * sizeof(double) / sizeof(uint4);

  __device__ __forceinline__ void load(const char* address, int width) {
    if (width == 1) {
      const uint2 bytes = __ldg(reinterpret_cast<const uint2*>(address));
      vectors_[0] = {bytes.x, bytes.y, 0, 0};
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (2 * i + 2 <= width) vectors_[i] = __ldg(reinterpret_cast<const uint4*>(address) + i);
    }
  }

  __device__ __forceinline__ void gather(const Chunked& from, Cursor cursor, int64_t remaining) {
    int64_t offsets[kChunk];
#pragma unroll
    for (int64_t& offset : offsets) {
      offset = cursor.offset();
      cursor.advance();
    }
    const auto gather_as = [&]<typename Bits>(Bits) {
      const auto* data = static_cast<const Bits*>(from.view.data);
      Bits elements[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) elements[i] = i < remaining ? __ldg(data + offsets[i]) : 0;
      memcpy(vectors_, elements, sizeof(elements));
    };
    if (from.width == 1) return gather_as(uint8_t{});
    if (from.width == 2) return gather_as(uint16_t{});
    if (from.width == 4) return gather_as(uint32_t{});
    gather_as(uint64_t{});
  }

  Element element_;
  uint4 vectors_[kVectors] = {};
};

}  // namespace assay::stats
