#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>

#include "assay/loading/safetensors.h"
#include "assay/loading/shard.h"

namespace assay {

// A shard of a stored tensor, and where it goes. The shard's shape may be any reshaping of the
// tensor's. The destination has as many elements as the local shard, in any dtype, on any device.
struct ShardRead {
  StoredTensor source;
  Shard shard;
  at::Tensor destination;
};

// Called on the caller's thread about ten times a second, with stored bytes done and in all. If it
// throws, reading stops and the exception is passed on.
using ReadProgress = std::function<void(int64_t done, int64_t total)>;

// Reads the shards, and no other tensor's bytes, on several threads, converting dtypes on the way.
// Its own memory is a few megabytes a thread, plus a copy of any destination that is not
// contiguous. For a GPU, reads overlap with copies on the current stream, through a ring of pinned
// buffers. Everything has arrived when it returns.
void read_shards(std::span<const ShardRead> reads, const ReadProgress& progress = {});

// The whole tensor, on the CPU, in its stored dtype.
at::Tensor read_tensor(const StoredTensor& source);

}  // namespace assay
