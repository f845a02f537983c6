// The weight is read and written once. Its loads are issued first and used last, so the products
// hide their latency. matrix_tiles.cuh and wide_tiles.cuh make the products.

#include "assay/cuda/launch.cuh"
#include "assay/lora/kernel.h"
#include "assay/lora/matrix_tiles.cuh"
#include "assay/lora/remainder.cuh"
#include "assay/lora/wide_tiles.cuh"

namespace assay::lora {
namespace {

template <typename T>
using Tiles = std::conditional_t<sizeof(T) == 2, MatrixTiles<T>, WideTiles<T>>;

template <typename T, typename Factor>
__device__ __forceinline__ Vector<T> merged(Vector<T> weights, const Wide<T>* sums, Wide<T> scale,
                                            Factor times_factor) {
  using Packet = cuda::Packet<T>;
#pragma unroll
  for (int p = 0; p < Vector<T>::kPackets; ++p) {
    Wide<T> results[Packet::kSize];
#pragma unroll
    for (int e = 0; e < Packet::kSize; ++e) {
      const int j = p * Packet::kSize + e;
      results[e] = std::fma(scale, sums[j], times_factor(weights.packets[p].wide(e), j));
    }
    weights.packets[p] = Packet::rounded(results);
  }
  return weights;
}

template <typename T, bool kFactor>
__global__ void __launch_bounds__(kThreads, Tiles<T>::kBlocks) merge_tiles(const Tiles<T> tiles) {
  using Real = Wide<T>;
  const Problem& problem = tiles.problem;
  tiles.for_own_shares([&]<int kRows>(const Share<T, kRows>& share) {
    // One for each of the thread's rows, or for each of its columns.
    constexpr int kSize = Vector<T>::kSize;
    Real factors[kRows > kSize ? kRows : kSize];
    const Operand& factor = problem.factor;
    const bool by_row = factor.column_stride == 0;
    if constexpr (kFactor) {
      read(factor, share.row, share.column, factor.row_stride + factor.column_stride,
           by_row ? share.rows : std::min(share.columns, int64_t{kSize}), factors);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i >= share.rows) break;
      const auto times_factor = [&](Real weight, int j) {
        return kFactor ? weight * (by_row ? factors[i] : factors[j]) : weight;
      };
      store(merged(share.weights[i], share.sums[i], static_cast<Real>(problem.scale), times_factor),
            address<T>(problem, share.row + i, share.column), share.columns);
    }
  });
}

template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

template <typename T>
__global__ void __launch_bounds__(kThreads, Tiles<T>::kBlocks)
    find_lost(const Tiles<T> tiles, uint32_t* mask) {
  const auto scale = static_cast<Wide<T>>(tiles.problem.scale);
  tiles.for_own_shares([&]<int kRows>(const Share<T, kRows>& share) {
    const auto as_it_is = [](Wide<T> weight, int) { return weight; };
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i >= share.rows) break;
      const Vector<T> old = share.weights[i];
      const Vector<T> undone =
          merged(merged(old, share.sums[i], scale, as_it_is), share.sums[i], -scale, as_it_is);
      uint32_t lost = 0;
#pragma unroll
      for (int j = 0; j < Vector<T>::kSize; ++j) {
        const bool differs =
            bit_cast<BitsOf<T>>(undone.element(j)) != bit_cast<BitsOf<T>>(old.element(j));
        lost |= static_cast<uint32_t>(differs && j < share.columns) << j;
      }
      if (lost == 0) continue;
      atomicOr(mask + (share.row + i) * mask_words(tiles.problem.columns) + share.column / 32,
               lost << share.column % 32);
    }
  });
}

template <typename SomeTiles, typename... More>
void launch_on_tiles(void (*kernel)(SomeTiles, More...), const Problem& problem, void* workspace,
                     void* stream, More... more) {
  const SomeTiles tiles(problem, workspace);
  if (tiles.count == 0) return;
  tiles.prepare(static_cast<cudaStream_t>(stream));
  cuda::launch("lora_merge_", kernel, tiles.count, kThreads, static_cast<cudaStream_t>(stream),
               tiles, more...);
}

template <typename... Parameters>
void launch_on_rows(void (*kernel)(Parameters...), int64_t rows, void* stream,
                    const Parameters&... arguments) {
  cuda::launch("lora_merge_", kernel, divide_up(rows, kRowsABlock), kRowThreads,
               static_cast<cudaStream_t>(stream), arguments...);
}

}  // namespace

size_t merge_cuda_workspace_bytes(const Problem& problem) {
  return visit_dtype(problem.dtype, [&]<typename T>(std::type_identity<T>) {
    return Tiles<T>(problem, nullptr).workspace_bytes();
  });
}

void merge_cuda(const Problem& problem, void* workspace, void* stream) {
  visit_dtype(problem.dtype, [&]<typename T>(std::type_identity<T>) {
    launch_on_tiles(problem.factor.data == nullptr ? merge_tiles<T, false> : merge_tiles<T, true>,
                    problem, workspace, stream);
  });
}

void find_lost_cuda(const Problem& problem, uint32_t* mask, void* workspace, void* stream) {
  visit_dtype(problem.dtype, [&]<typename T>(std::type_identity<T>) {
    void (*const kernel)(Tiles<T>, uint32_t*) = find_lost<T>;
    launch_on_tiles(kernel, problem, workspace, stream, mask);
  });
}

void hash_rows_cuda(const Bytes& bytes, uint32_t* hashes, void* stream) {
  launch_on_rows(hash_rows, bytes.rows, stream, bytes, hashes);
}

void count_lost_cuda(const Lost& lost, void* stream) {
  launch_on_rows(count_lost, lost.weight.rows, stream, lost);
}

void move_lost_cuda(const Lost& lost, bool back, void* stream) {
  const auto as = [&]<typename Bits>(Bits) {
    launch_on_rows(back ? move_lost<Bits, true> : move_lost<Bits, false>, lost.weight.rows, stream,
                   lost);
  };
  lost.element_bytes == 2   ? as(uint16_t{})
  : lost.element_bytes == 4 ? as(uint32_t{})
                            : as(uint64_t{});
}

}  // namespace assay::lora
