// A block streams through one piece of one array. The table of arrays travels in the kernel's
// parameters, so nothing is copied to the device first and a call can be captured in a graph.

#include <cuda_runtime.h>

#include "assay/cuda/launch.cuh"
#include "assay/cuda/row_plan.cuh"
#include "assay/grads/kernel.h"

namespace assay::grads {
namespace {

using cuda::kBatchVectors;
using cuda::kBlockThreads;
using cuda::Vector;

template <typename T>
using Block = cuda::Team<T, kBlockThreads>;

// A sum needs the one and a sketch the other, and a table has no room for both.
union WeightOrSalt {
  double weight;
  uint32_t salt;
};

// Arrays of one dtype, none of them empty. Block b of the grid takes piece b.
template <typename T>
struct Table {
  static constexpr int kCapacity = 128;  // A kernel's parameters must fit in 4 KB.
  T* data[kCapacity];
  int64_t length[kCapacity];
  WeightOrSalt extra[kCapacity];
  int first_piece[kCapacity];
  int arrays;
  int pieces;
  int64_t piece_length;
};
static_assert(sizeof(Table<float>) < 4000);

template <typename T>
struct Piece {
  T* data;
  int64_t first, length;
  WeightOrSalt extra;
};

template <typename T>
__device__ __forceinline__ Piece<T> piece_of_block(const Table<T>& table) {
  const int piece = static_cast<int>(blockIdx.x);
  int array = 0;
  for (int jump = Table<T>::kCapacity / 2; jump > 0; jump /= 2) {
    if (array + jump < table.arrays && table.first_piece[array + jump] <= piece) array += jump;
  }
  const int64_t first = (piece - table.first_piece[array]) * table.piece_length;
  const int64_t rest = table.length[array] - first;
  return {table.data[array] + first, first, rest < table.piece_length ? rest : table.piece_length,
          table.extra[array]};
}

__device__ __forceinline__ double sum_over_block(double value) {
  return cuda::block_reduce<kBlockThreads>(value, [](double a, double b) { return a + b; });
}

// Thread t holds the slots from t * kSize % kSlots on. Slot s is written to `to[s * stride]`.
template <int kSize>
__device__ __forceinline__ void store_slots(const double (&mine)[kSize], double* to,
                                            int64_t stride) {
  constexpr int kPerRun = kSlots / kSize, kWarps = kBlockThreads / cuda::kWarpSize;
  __shared__ double of_warps[kWarps][kSlots];
  const unsigned lane = threadIdx.x % cuda::kWarpSize, warp = threadIdx.x / cuda::kWarpSize;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    double sum = mine[i];
#pragma unroll
    for (int distance = kPerRun; distance < cuda::kWarpSize; distance *= 2) {
      sum += cuda::shuffle_down(sum, distance);
    }
    if (lane < kPerRun) of_warps[warp][lane * kSize + i] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= kSlots) return;
  double sum = 0;
#pragma unroll
  for (const auto& slots : of_warps) sum += slots[threadIdx.x];
  to[threadIdx.x * stride] = sum * kRunScale;
}

// The numbers of a piece's sketch are written `stride` apart.
template <typename T, bool kSketches>
__global__ void __launch_bounds__(kBlockThreads)
    sum_pieces(const Table<T> table, double* sums, int64_t stride) {
  const Piece<T> piece = piece_of_block(table);
  const cuda::VectorReader<T> reader(piece.data, piece.length, 1, 0, T{});
  double partial[kBatchVectors] = {}, slots[Vector<T>::kSize] = {};
  for (int64_t first = threadIdx.x * Vector<T>::kSize; first < piece.length;
       first += Block<T>::kBatch) {
    Vector<T> vectors[kBatchVectors];
    reader.template read<Block<T>::kSpacing>(first, vectors);
#pragma unroll
    for (int v = 0; v < kBatchVectors; ++v) {
      const auto run = static_cast<uint32_t>(
          static_cast<uint64_t>(piece.first + first + v * Block<T>::kSpacing) / kSlots);
      const double factor = kSketches ? run_factor(piece.extra.salt + run) : 0;
#pragma unroll
      for (int i = 0; i < Vector<T>::kSize; ++i) {
        constexpr int kPacket = cuda::Packet<T>::kSize;
        const double value = vectors[v].packets[i / kPacket].wide(i % kPacket);
        partial[v] += value * value;
        if constexpr (kSketches) slots[i] += value * factor;
      }
    }
  }
  double sum = 0;
#pragma unroll
  for (const double part : partial) sum += part;
  sum = sum_over_block(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = kSketches ? sum : piece.extra.weight * sum;
  if constexpr (kSketches) store_slots(slots, sums + stride + blockIdx.x, stride);
}

// One block for each total, so that the order is fixed.
__global__ void __launch_bounds__(kBlockThreads)
    add_sums(const double* sums, int64_t count, double* totals) {
  double sum = 0;
#pragma unroll 16
  for (int64_t i = threadIdx.x; i < count; i += kBlockThreads) sum += sums[blockIdx.x * count + i];
  sum = sum_over_block(sum);
  if (threadIdx.x == 0) totals[blockIdx.x] = sum;
}

// With the writer's origin, an element is read once, by the thread that then writes it.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads) scale_pieces(const Table<T> table, double factor) {
  using Packet = cuda::Packet<T>;
  const Piece<T> piece = piece_of_block(table);
  const cuda::VectorWriter<T> writer(piece.data, piece.length);
  const cuda::VectorReader<T, cuda::Source::kWritten> reader(piece.data, piece.length, 1,
                                                             writer.origin(), T{});
  for (int64_t first = writer.origin() + Block<T>::member() * Vector<T>::kSize;
       first < piece.length; first += Block<T>::kBatch) {
    Vector<T> vectors[kBatchVectors];
    reader.template read<Block<T>::kSpacing>(first, vectors);
#pragma unroll
    for (Vector<T>& vector : vectors) {
#pragma unroll
      for (Packet& packet : vector.packets) {
        Wide<T> products[Packet::kSize];
#pragma unroll
        for (int i = 0; i < Packet::kSize; ++i) products[i] = scaled<T>(packet.wide(i), factor);
        packet = Packet::rounded(products);
      }
    }
    writer.template write<Block<T>::kSpacing>(first, vectors);
  }
}

// Calls `body(table)` on tables that hold every array once.
template <bool kSketches = false, typename Body>
void for_each_table(Arrays arrays, const Body& body) {
  const int64_t piece = piece_length(arrays);
  for (const DType dtype : {DType::kFloat64, DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
      Table<T> table{.piece_length = piece};
      for (const Array& array : arrays) {
        if (array.dtype != dtype || array.length == 0) continue;
        table.data[table.arrays] = static_cast<T*>(array.data);
        table.length[table.arrays] = array.length;
        table.extra[table.arrays] =
            kSketches ? WeightOrSalt{.salt = array.salt} : WeightOrSalt{.weight = array.weight};
        table.first_piece[table.arrays] = table.pieces;
        table.pieces += static_cast<int>(count_pieces(array, piece));
        if (++table.arrays < Table<T>::kCapacity) continue;
        body(table);
        table.arrays = table.pieces = 0;
      }
      if (table.arrays > 0) body(table);
    });
  }
}

template <bool kSketches>
void launch_sums(Arrays arrays, double* workspace, double* totals, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  const int64_t pieces = sum_of_squares_cuda_workspace(arrays);
  double* next = workspace;
  for_each_table<kSketches>(arrays, [&]<typename T>(const Table<T>& table) {
    cuda::launch("sum_of_squares", sum_pieces<T, kSketches>, table.pieces, kBlockThreads, queue,
                 table, next, pieces);
    next += table.pieces;
  });
  cuda::launch("sum_of_squares", add_sums, kSketches ? kSketchLength : 1, kBlockThreads, queue,
               workspace, pieces, totals);
}

}  // namespace

int64_t sum_of_squares_cuda_workspace(Arrays arrays) {
  const int64_t piece = piece_length(arrays);
  int64_t pieces = 0;
  for (const Array& array : arrays) pieces += count_pieces(array, piece);
  return pieces;
}

void sum_of_squares_cuda(Arrays arrays, double* workspace, double* sum, void* stream) {
  launch_sums<false>(arrays, workspace, sum, stream);
}

void sketch_cuda(Arrays arrays, double* workspace, double* sketch, void* stream) {
  launch_sums<true>(arrays, workspace, sketch, stream);
}

void scale_cuda(Arrays arrays, double factor, void* stream) {
  for_each_table(arrays, [&]<typename T>(const Table<T>& table) {
    cuda::launch("scale_", scale_pieces<T>, table.pieces, kBlockThreads,
                 static_cast<cudaStream_t>(stream), table, factor);
  });
}

}  // namespace assay::grads
