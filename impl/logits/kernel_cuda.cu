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
template <typename T, typename Cap>
constexpr int kForwardBlocks = sizeof(T) == 8               ? 2
                               : std::is_same_v<Cap, NoCap> ? 4
                                                            : 3;
template <typename T, typename Cap>
constexpr int kBackwardBlocks = sizeof(T) == 8 || !std::is_same_v<Cap, NoCap> ? 2 : 3;

template <typename Real>
struct SoftCap {
  Real gain;

  // 1 - tanh^2 would cancel where the cap is reached.
  __device__ Capped<Real> operator()(Real logit) const {
    using Power = Exponential<Real>;
    const Real scaled = logit * gain, value = std::tanh(scaled), above = 1 + std::abs(value);
    const Real power = Power::flushed(std::abs(scaled) * static_cast<Real>(-2 * Power::kPerNat));
    return {value, power * gain * above * above};
  }
};

template <typename T>
__device__ Wide<T> rate_of(const Inputs& in, int64_t row) {
  return static_cast<Wide<T>>(scale_of(in, row) * Exponential<Wide<T>>::kPerNat);
}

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

template <typename T, cuda::Source kSource = cuda::Source::kConstant>
__device__ cuda::VectorReader<T, kSource> read_row(const Rows& logits, int64_t row,
                                                   int origin = 0) {
  return {logits.row<T>(row), logits.length, logits.step, origin, minus_infinity<T>()};
}

// Of the vector at column `first`. The padding after the row's end must stay at -inf.
template <typename T>
__device__ __forceinline__ void add_capped(RunningSummary<Wide<T>>& running,
                                           const cuda::Vector<T>& vector, int64_t first,
                                           int64_t length, SoftCap<Wide<T>> cap) {
  using Wider = cuda::Vector<Wide<T>>;
  constexpr int kSize = cuda::Vector<T>::kSize;
  const int present = length - first < kSize ? static_cast<int>(length - first) : kSize;
  Wider capped[kSize / Wider::kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const Wide<T> value = cap(widen(vector.element(i))).value;
    capped[i / Wider::kSize].packets[i % Wider::kSize].value =
        i < present ? value : minus_infinity<Wide<T>>();
  }
  running.add(capped);
}

// Finishes each row that is one slice. Otherwise leaves each slice's summary in `partials`.
template <typename T, int kThreads, typename Cap>
__global__ void __launch_bounds__(kBlockThreads, (kForwardBlocks<T, Cap>))
    summarise_slices(const ForwardArgs args, const RowPlan plan, const Cap cap,
                     Summary<T>* partials) {
  using Team = cuda::Team<T, kThreads>;
  constexpr bool kCaps = !std::is_same_v<Cap, NoCap>;
  for (int64_t task = Team::index(); task < plan.tasks; task += Team::count()) {
    const Slice slice = Slice::of(plan, task, args.in.logits.length);
    RunningSummary<std::conditional_t<kCaps, Wide<T>, T>> running(rate_of<T>(args.in, slice.row));
    if (!can_skip(args, slice.row)) {
      const auto reader = read_row<T>(args.in.logits, slice.row);
      for (int64_t first = slice.begin + Team::member() * cuda::Vector<T>::kSize; first < slice.end;
           first += Team::kBatch) {
        cuda::Vector<T> batch[kBatchVectors];
        reader.template read<Team::kSpacing>(first, batch);
        if constexpr (kCaps) {
#pragma unroll
          for (int v = 0; v < kBatchVectors; ++v) {
            add_capped(running, batch[v], first + v * Team::kSpacing, args.in.logits.length, cap);
          }
        } else {
          running.add(batch);
        }
      }
    }
    const Summary<T> summary = Team::reduce(
        running.summary(), Merge<Wide<T>>{static_cast<Wide<T>>(scale_of(args.in, slice.row))});
    if (Team::member() != 0) continue;
    if (plan.slices == 1) {
      finish_row<T>(args, slice.row, summary, cap);
    } else {
      partials[task] = summary;
    }
  }
}

// A warp for each row. A second launch needs no counter in the workspace, and so no memset.
template <typename T, typename Cap>
__global__ void __launch_bounds__(kBlockThreads, 2)
    merge_slices(const ForwardArgs args, const int slices, const Cap cap,
                 const Summary<T>* partials) {
  using Team = cuda::Team<T, kWarpSize>;
  for (int64_t row = Team::index(); row < args.in.logits.count; row += Team::count()) {
    const Merge<Wide<T>> combine{static_cast<Wide<T>>(scale_of(args.in, row))};
    Summary<T> summary;
    for (int slice = Team::member(); slice < slices; slice += kWarpSize) {
      summary = combine(summary, partials[row * slices + slice]);
    }
    summary = Team::reduce(summary, combine);
    if (Team::member() == 0) finish_row<T>(args, row, summary, cap);
  }
}

// Replaces logits by their gradients. The slope is per unit of Exponential's exponent.
// Subnormal powers are kept, because a large incoming gradient can scale them back into range.
template <typename T, typename Cap>
__device__ __forceinline__ void differentiate(cuda::Vector<T>& vector,
                                              const RowGradient<Wide<T>>& gradient, Wide<T> rate,
                                              Cap cap) {
  using Packet = cuda::Packet<T>;
#pragma unroll
  for (Packet& packet : vector.packets) {
    Wide<T> values[Packet::kSize];
#pragma unroll
    for (int i = 0; i < Packet::kSize; ++i) {
      const Capped<Wide<T>> logit = cap(packet.wide(i));
      const Wide<T> exponent = exponent_of(logit.value, gradient.max, rate);
      values[i] = Exponential<Wide<T>>::of(exponent) *
                  (gradient.offset + gradient.slope * exponent) * logit.slope;
    }
    packet = Packet::rounded(values);
  }
}

// Vectors are aligned to the gradient, since a load can be realigned and a store cannot. In
// place, a thread therefore reads exactly what it writes.
template <typename T, int kThreads, typename Cap>
__global__ void __launch_bounds__(kBlockThreads, (kBackwardBlocks<T, Cap>))
    write_gradients(const BackwardArgs args, const RowPlan plan, const Cap cap) {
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

    // In place, only the thread that will overwrite the label's logit may read it.
    const int64_t column = label_column(args.in, slice.row);
    const bool has_label = column >= 0 && column >= start && column < slice.end &&
                           (column - start) % Team::kSpacing < kSize;
    RowGradient<Real> gradient = begin_row<T, Real>(args, slice.row, cap, has_label);
    const Real rate = rate_of<T>(args.in, slice.row);
    gradient.slope *= static_cast<Real>(1 / Exponential<Real>::kPerNat);
    const auto reader =
        read_row<T, cuda::Source::kWritten>(args.in.logits, slice.row, writer.origin());
    for (int64_t first = start; first < slice.end; first += Team::kBatch) {
      cuda::Vector<T> batch[kBatchVectors];
      reader.template read<Team::kSpacing>(first, batch);
#pragma unroll
      for (auto& vector : batch) differentiate(vector, gradient, rate, cap);
      writer.template write<Team::kSpacing>(first, batch);
    }

    // The thread that wrote the label's column writes it again, which needs no barrier.
    if (has_label) out[column] = narrow<T>(gradient.at_label);
  }
}

template <typename T>
RowPlan plan_for(const Inputs& in) {
  return cuda::plan_rows<T>(in.logits.count, in.logits.length);
}

template <typename T, typename Cap>
void forward(const ForwardArgs& args, Cap cap, void* workspace, cudaStream_t stream) {
  const RowPlan plan = plan_for<T>(args.in);
  auto* const partials = static_cast<Summary<T>*>(workspace);
  const auto kernel = plan.team_threads == kWarpSize ? summarise_slices<T, kWarpSize, Cap>
                                                     : summarise_slices<T, kBlockThreads, Cap>;
  cuda::launch("logits forward", kernel, plan.blocks(), kBlockThreads, stream, args, plan, cap,
               partials);
  if (plan.slices == 1) return;
  const int64_t blocks = cuda::divide_up(args.in.logits.count, kBlockThreads / kWarpSize);
  cuda::launch("logits forward", merge_slices<T, Cap>, blocks, kBlockThreads, stream, args,
               plan.slices, cap, partials);
}

template <typename T, typename Cap>
void backward(const BackwardArgs& args, Cap cap, cudaStream_t stream) {
  const RowPlan plan = plan_for<T>(args.in);
  const auto kernel = plan.team_threads == kWarpSize ? write_gradients<T, kWarpSize, Cap>
                                                     : write_gradients<T, kBlockThreads, Cap>;
  cuda::launch("logits backward", kernel, plan.blocks(), kBlockThreads, stream, args, plan, cap);
}

template <typename T, typename Body>
void visit_cap(const Inputs& in, const Body& body) {
  in.gain == 0 ? body(NoCap()) : body(SoftCap<Wide<T>>{static_cast<Wide<T>>(in.gain)});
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
    visit_cap<T>(args.in, [&](auto cap) {
      forward<T>(args, cap, workspace, static_cast<cudaStream_t>(stream));
    });
  });
}

void backward_cuda(const BackwardArgs& args, void* stream) {
  visit_dtype(args.in.logits.dtype, [&]<typename T>(std::type_identity<T>) {
    visit_cap<T>(args.in,
                 [&](auto cap) { backward<T>(args, cap, static_cast<cudaStream_t>(stream)); });
  });
}

bool is_capturing_cuda(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t error = cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status);
  return error != cudaSuccess || status != cudaStreamCaptureStatusNone;
}

}  // namespace assay::logits
