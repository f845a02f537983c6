#include "assay/loading/gather.h"

#include <algorithm>
#include <cerrno>
#include <climits>
#include <span>
#include <system_error>

#include "assay/loading/safetensors_header.h"

namespace assay {

void Gather::add(Range bytes) {
  if (bytes.size() == 0) return;
  const int64_t gap = bytes.begin - pending_.end;
  if (parts_.empty() || gap >= std::ssize(discarded_) || parts_.size() + 2 > IOV_MAX) {
    finish();
    pending_.begin = bytes.begin;
  } else if (gap > 0) {
    parts_.push_back({discarded_.data(), static_cast<size_t>(gap)});
  }
  parts_.push_back({out_, static_cast<size_t>(bytes.size())});
  out_ += bytes.size();
  pending_.end = bytes.end;
}

void Gather::finish() {
  for (std::span left(parts_); !left.empty();) {
    ssize_t count = preadv(descriptor_, left.data(), static_cast<int>(left.size()), pending_.begin);
    if (count == 0) throw CheckpointError("it was truncated while it was being read");
    if (count < 0 && errno != EINTR) {
      throw CheckpointError("cannot read it: " + std::generic_category().message(errno));
    }
    while (count > 0) {
      iovec& part = left.front();
      const auto filled = std::min<ssize_t>(count, static_cast<ssize_t>(part.iov_len));
      part = {static_cast<char*>(part.iov_base) + filled, part.iov_len - filled};
      if (part.iov_len == 0) left = left.subspan(1);
      pending_.begin += filled;
      count -= filled;
    }
  }
  parts_.clear();
}

}  // namespace assay
