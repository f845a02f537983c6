// Both passes are bound by memory. Each reads the logits once, several 16-byte vectors a thread at
// a time, and spends one hardware exponential and a few other instructions on each logit.

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#include "assay/cuda/launch.cuh"
#include "assay/cuda/row_plan.cuh"
#include "assay/cuda/vector.cuh"
#include "assay/logits/exponential.cuh"
#include "assay/logits/kernel.h"
#include "assay/logits/row_steps.h"
#include "assay/logits/running_summary.cuh"

namespace assay::logits {
namespace {

using cuda::kBatchVectors;
using cuda::kBlockThreads;
using cuda::kWarpSize;
using cuda::RowPlan;

// The most blocks that fit on a multiprocessor without spilling registers.
template <typename T>
constexpr int kForwardBlocks = sizeof(T) == 8 ? 2 : 4;
template <typename T>
constexpr int kBackwardBlocks = sizeof(T) == 8 ? 2 : 3;

template <typename T>
using Summary = RowSummary<Wide<T>>;

template <typename Real>
struct Merge {
  Real scale;
  __device__ RowSummary<Real> operator()(RowSummary<Real> a, RowSummary<Real> b) const {
    return merge(a, b, scale);
  }
};

// A row and the columns [begin, end) of it that a team works on.
struct Slice {
  int64_t row, begin, end;

  // Slices are cut from `origin`, which is not positive; the last one takes what that leaves over.
  __device__ static Slice of(const RowPlan& plan, int64_t task, int64_t length, int origin = 0) {
    const int64_t row = row_of(plan, task);
    const int64_t index = task - row * plan.slices;
    const int64_t begin = origin + index * plan.slice_length;
    return {row, begin, index == plan.slices - 1 ? length : begin + plan.slice_length};
  }

  __device__ static int64_t row_of(const RowPlan& plan, int64_t task) {
    return plan.slices == 1 ? task : task / plan.slices;
  }
};

template <typename T>
__device__ cuda::VectorReader<T> read_row(const Rows& logits, int64_t row, int origin = 0) {
  return {logits.row<T>(row), logits.length, logits.step, origin, minus_infinity<T>()};
}

// Finishes each row that is one slice. Otherwise leaves each slice's summary in `partials`.
template <typename T, int kThreads>
__global__ void __launch_bounds__(kBlockThreads, kForwardBlocks<T>)
    summarise_slices(const ForwardArgs args, const RowPlan plan, const Wide<T> rate,
                     Summary<T>* partials) {
  using Team = cuda::Team<T, kThreads>;
  for (int64_t task = Team::index(); task < plan.tasks; task += Team::count()) {
    const Slice slice = Slice::of(plan, task, args.in.logits.length);
    RunningSummary<T> running(rate);
    if (!can_skip(args, slice.row)) {
      const auto reader = read_row<T>(args.in.logits, slice.row);
      for (int64_t first = slice.begin + Team::member() * cuda::Vector<T>::kSize; first < slice.end;
           first += Team::kBatch) {
        cuda::Vector<T> batch[kBatchVectors];
        reader.template read<Team::kSpacing>(first, batch);
        running.add(batch);
      }
    }
    const Summary<T> summary =
        Team::reduce(running.summary(), Merge<Wide<T>>{static_cast<Wide<T>>(args.in.scale)});
    if (Team::member() != 0) continue;
    if (plan.slices == 1) {
      finish_row<T>(args, slice.row, summary);
    } else {
      partials[task] = summary;
    }
  }
}

// A block for each row. A second launch needs no counter in the workspace, and so no memset.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    merge_slices(const ForwardArgs args, const int slices, const Summary<T>* partials) {
  using Team = cuda::Team<T, kBlockThreads>;
  const Merge<Wide<T>> combine{static_cast<Wide<T>>(args.in.scale)};
  for (int64_t row = Team::index(); row < args.in.logits.count; row += Team::count()) {
    Summary<T> summary;
    for (int slice = Team::member(); slice < slices; slice += kBlockThreads) {
      summary = combine(summary, partials[row * slices + slice]);
    }
    summary = Team::reduce(summary, combine);
    if (Team::member() == 0) finish_row<T>(args, row, summary);
  }
}

// Replaces logits by their gradients. The slope is per unit of Exponential's exponent.
// Subnormal powers are kept, because a large incoming gradient can scale them back into range.
template <typename T>
__device__ __forceinline__ void differentiate(cuda::Vector<T>& vector,
                                              const RowGradient<Wide<T>>& gradient, Wide<T> rate) {
  using Packet = cuda::Packet<T>;
#pragma unroll
  for (Packet& packet : vector.packets) {
    Wide<T> values[Packet::kSize];
#pragma unroll
    for (int i = 0; i < Packet::kSize; ++i) {
      const Wide<T> exponent = exponent_of(packet.wide(i), gradient.max, rate);
      values[i] =
          Exponential<Wide<T>>::of(exponent) * (gradient.offset + gradient.slope * exponent);
    }
    packet = Packet::rounded(values);
  }
}

// Vectors are aligned to the gradient, since a load can be realigned and a store cannot.
template <typename T, int kThreads>
__global__ void __launch_bounds__(kBlockThreads, kBackwardBlocks<T>)
    write_gradients(const BackwardArgs args, const RowPlan plan, const Wide<T> rate) {
  using Team = cuda::Team<T, kThreads>;
  using Real = Wide<T>;
  constexpr int kSize = cuda::Vector<T>::kSize;
  const int64_t length = args.in.logits.length;
  for (int64_t task = Team::index(); task < plan.tasks; task += Team::count()) {
    T* const out = static_cast<T*>(args.grad_logits) + Slice::row_of(plan, task) * length;
    const cuda::VectorWriter<T> writer(out, length);
    const Slice slice = Slice::of(plan, task, length, writer.origin());
    const int64_t start = slice.begin + Team::member() * kSize;

    if (has_no_gradient(args, slice.row)) {
      for (int64_t first = start; first < slice.end; first += Team::kSpacing) {
        writer.write(first, cuda::Vector<T>{});
      }
      continue;
    }

    RowGradient<Real> gradient = begin_row<T, Real>(args, slice.row);
    gradient.slope *= static_cast<Real>(1 / Exponential<Real>::kPerNat);
    const auto reader = read_row<T>(args.in.logits, slice.row, writer.origin());
    for (int64_t first = start; first < slice.end; first += Team::kBatch) {
      cuda::Vector<T> batch[kBatchVectors];
      reader.template read<Team::kSpacing>(first, batch);
#pragma unroll
      for (auto& vector : batch) differentiate(vector, gradient, rate);
      writer.template write<Team::kSpacing>(first, batch);
    }

    // The thread that wrote the label's column writes it again, which needs no barrier.
    const int64_t column = label_column(args.in, slice.row);
    if (column >= 0 && column >= start && column < slice.end &&
        (column - start) % Team::kSpacing < kSize) {
      out[column] = narrow<T>(gradient.at_label);
    }
  }
}

template <typename T>
RowPlan plan_for(const Inputs& in) {
  return cuda::plan_rows<T>(in.logits.count, in.logits.length);
}

template <typename T>
Wide<T> rate_for(const Inputs& in) {
  return static_cast<Wide<T>>(in.scale * Exponential<Wide<T>>::kPerNat);
}

template <typename T>
void forward(const ForwardArgs& args, void* workspace, cudaStream_t stream) {
  const RowPlan plan = plan_for<T>(args.in);
  auto* const partials = static_cast<Summary<T>*>(workspace);
  const auto kernel = plan.team_threads == kWarpSize ? summarise_slices<T, kWarpSize>
                                                     : summarise_slices<T, kBlockThreads>;
  cuda::launch("logits forward", kernel, plan.blocks(), kBlockThreads, stream, args, plan,
               rate_for<T>(args.in), partials);
  if (plan.slices == 1) return;
  cuda::launch("logits forward", merge_slices<T>, args.in.logits.count, kBlockThreads, stream, args,
               plan.slices, partials);
}

template <typename T>
void backward(const BackwardArgs& args, cudaStream_t stream) {
  const RowPlan plan = plan_for<T>(args.in);
  const auto kernel = plan.team_threads == kWarpSize ? write_gradients<T, kWarpSize>
                                                     : write_gradients<T, kBlockThreads>;
  cuda::launch("logits backward", kernel, plan.blocks(), kBlockThreads, stream, args, plan,
               rate_for<T>(args.in));
}

}  // namespace

size_t forward_cuda_workspace_bytes(const ForwardArgs& args) {
  return visit_dtype(args.in.logits.dtype, [&]<typename T>(std::type_identity<T>) -> size_t {
    const RowPlan plan = plan_for<T>(args.in);
    return plan.slices == 1 ? 0 : plan.tasks * sizeof(Summary<T>);
  });
}

void forward_cuda(const ForwardArgs& args, void* workspace, void* stream) {
  visit_dtype(args.in.logits.dtype, [&]<typename T>(std::type_identity<T>) {
    forward<T>(args, workspace, static_cast<cudaStream_t>(stream));
  });
}

void backward_cuda(const BackwardArgs& args, void* stream) {
  visit_dtype(args.in.logits.dtype, [&]<typename T>(std::type_identity<T>) {
    backward<T>(args, static_cast<cudaStream_t>(stream));
  });
}

}  // namespace assay::logits
