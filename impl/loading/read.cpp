#include "assay/loading/read.h"

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <future>
#include <optional>

#include "assay/kernel/huge_pages.h"
#include "assay/kernel/parallel.h"
#include "assay/loading/gather.h"
#include "assay/loading/widen.h"

namespace assay {
namespace {

// A thread takes this many stored bytes at a time: enough for the disk and for a copy engine, and
// enough that two threads seldom fault in the same huge page.
constexpr int64_t kPieceBytes = 4 << 20;
// On the CPU a piece is converted in steps that stay in L2, and that ATen does not parallelise.
constexpr int64_t kStepElements = 32768;
// More threads than cores keep a cold disk busy.
constexpr int kFewestThreads = 4, kMostThreads = 16;

struct Target {
  const ShardRead* read;
  at::Tensor flat;  // The destination, or a contiguous stand-in for it.
  std::optional<c10::Stream> stream;

  int64_t element_size() const {
    return static_cast<int64_t>(c10::elementSize(read->source.dtype));
  }
};

struct Piece {
  const Target* target;
  Range elements;
};

void check(const ShardRead& read) {
  const StoredTensor& source = read.source;
  if (source.dtype == at::ScalarType::Undefined) {
    throw CheckpointError(source.file->path().string() + ": Torch has no dtype for a tensor in it");
  }
  TORCH_CHECK_VALUE(
      c10::multiply_integers(source.shape) == c10::multiply_integers(read.shard.shape()) &&
          read.destination.numel() == read.shard.local_elements(),
      "read_shards: cannot read the shard ", read.shard.local_shape(), " of ", read.shard.shape(),
      " from a tensor of shape ", source.shape, " into one of shape ", read.destination.sizes());
  TORCH_CHECK_VALUE(!read.destination.is_meta(), "read_shards: a destination is on meta");
}

Target target_of(const ShardRead& read) {
  const at::Tensor out = read.destination.detach();
  Target target{&read,
                out.is_contiguous() ? out.view(-1) : at::empty({out.numel()}, out.options())};
  if (out.is_cpu()) {
    prefer_huge_pages(target.flat.data_ptr(), target.flat.nbytes());
  } else {
    target.stream = c10::impl::VirtualGuardImpl(out.device().type()).getStream(out.device());
  }
  return target;
}

// One thread's buffers, and the file that it has open.
class Lane {
 public:
  Lane() = default;
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;

  void move(const Piece& piece) {
    const Target& target = *piece.target;
    const Range& all = piece.elements;
    if (target.stream) return move_to_device(target, all, *target.stream);
    if (target.flat.scalar_type() == target.read->source.dtype) {
      return gather(target, all,
                    static_cast<char*>(target.flat.data_ptr()) + all.begin * target.element_size());
    }
    if (!step_.defined()) step_ = at::empty({kStepElements}, at::kLong);
    for (int64_t begin = all.begin; begin < all.end; begin += kStepElements) {
      stage(target, {begin, std::min(all.end, begin + kStepElements)}, step_);
    }
  }

  void finish() {
    for (Slot& slot : ring_) slot.wait();
  }

 private:
  struct Slot {
    at::Tensor pinned;
    std::optional<c10::Event> copied;

    void wait() {
      if (copied) copied->synchronize();
      copied.reset();
    }
  };

  void gather(const Target& target, Range elements, void* out) {
    const StoredTensor& source = target.read->source;
    const int64_t size = target.element_size();
    try {
      if (file_ != source.file.get()) {
        opened_ = source.file->reopen();
        file_ = source.file.get();
      }
      Gather bytes(opened_->descriptor(), out);
      target.read->shard.for_each_run(elements, [&](Range run) {
        bytes.add({source.offset + run.begin * size, source.offset + run.end * size});
      });
      bytes.finish();
    } catch (const CheckpointError& error) {
      throw CheckpointError(source.file->path().string() + ": " + error.what());
    }
  }

  void stage(const Target& target, Range elements, const at::Tensor& buffer) {
    gather(target, elements, buffer.data_ptr());
    if (target.flat.is_cpu() && target.flat.scalar_type() == at::kFloat &&
        target.read->source.dtype == at::kBFloat16) {
      return widen_bfloat16(buffer.data_ptr(), elements.size(),
                            target.flat.data_ptr<float>() + elements.begin);
    }
    const at::Tensor stored = buffer.view(target.read->source.dtype).narrow(0, 0, elements.size());
    target.flat.narrow(0, elements.begin, elements.size()).copy_(stored, /*non_blocking=*/true);
  }

  // While one slot is copied to the device, the other is read from the file.
  void move_to_device(const Target& target, Range elements, c10::Stream stream) {
    const c10::StreamGuard guard(stream);
    Slot& slot = ring_[turn_++ % ring_.size()];
    slot.wait();
    if (!slot.pinned.defined()) {
      slot.pinned = at::empty({kPieceBytes}, at::TensorOptions(at::kByte).pinned_memory(true));
    }
    stage(target, elements, slot.pinned);
    slot.copied.emplace(stream.device_type()).record(stream);
  }

  const StoredFile* file_ = nullptr;
  std::unique_ptr<OpenFile> opened_;
  at::Tensor step_;
  std::array<Slot, 2> ring_;
  size_t turn_ = 0;
};

void move_all(const std::vector<Piece>& pieces, int64_t total, const ReadProgress& progress) {
  std::atomic<size_t> next = 0;
  std::atomic<int64_t> done = 0;
  const auto stop = [&] { next = pieces.size(); };
  const auto work = [&, inference = c10::InferenceMode::is_enabled()] {
    const c10::InferenceMode mode(inference);
    Lane lane;
    try {
      for (size_t index = next++; index < pieces.size(); index = next++) {
        lane.move(pieces[index]);
        done += pieces[index].elements.size() * pieces[index].target->element_size();
      }
    } catch (...) {
      stop();
      throw;
    }
    lane.finish();
  };
  if (total <= kPieceBytes) return work();

  std::vector<std::future<void>> threads(std::clamp(thread_count(), kFewestThreads, kMostThreads));
  try {
    for (auto& thread : threads) thread = std::async(std::launch::async, work);
    for (auto& thread : threads) {
      while (thread.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
        if (progress) progress(done, total);
      }
      thread.get();
    }
  } catch (...) {
    stop();
    throw;
  }
}

}  // namespace

void read_shards(std::span<const ShardRead> reads, const ReadProgress& progress) {
  for (const ShardRead& read : reads) check(read);
  std::vector<Target> targets;
  targets.reserve(reads.size());
  for (const ShardRead& read : reads) targets.push_back(target_of(read));
  // In the order of the bytes on disk.
  std::sort(targets.begin(), targets.end(), [](const Target& a, const Target& b) {
    const StoredTensor &first = a.read->source, &second = b.read->source;
    return std::tie(first.file, first.offset) < std::tie(second.file, second.offset);
  });

  std::vector<Piece> pieces;
  int64_t total = 0;
  for (const Target& target : targets) {
    const int64_t elements = target.flat.numel(), step = kPieceBytes / target.element_size();
    for (int64_t begin = 0; begin < elements; begin += step) {
      pieces.push_back({&target, {begin, std::min(elements, begin + step)}});
    }
    total += elements * target.element_size();
  }
  move_all(pieces, total, progress);

  for (const Target& target : targets) {
    const at::Tensor& out = target.read->destination;
    if (!out.is_contiguous()) out.detach().copy_(target.flat.view(out.sizes()));
  }
  if (progress) progress(total, total);
}

at::Tensor read_tensor(const StoredTensor& source) {
  // For a dtype that Torch lacks, read_shards has the error.
  const bool known = source.dtype != at::ScalarType::Undefined;
  const ShardRead read{source, Shard(source.shape),
                       known ? at::empty(source.shape, source.dtype) : at::Tensor()};
  read_shards({&read, 1});
  return read.destination;
}

}  // namespace assay
