#pragma once

#include <sys/uio.h>

#include <array>
#include <vector>

#include "assay/loading/shard.h"

namespace assay {

// Reads ascending byte ranges of a file into one buffer, end to end. Ranges that are less than a
// page apart share a system call, since the disk delivers the bytes between them anyway.
// A read that fails or falls short throws CheckpointError.
class Gather {
 public:
  Gather(int descriptor, void* out) : descriptor_(descriptor), out_(static_cast<char*>(out)) {}

  void add(Range bytes);
  void finish();

 private:
  int descriptor_;
  char* out_;
  Range pending_;
  std::vector<iovec> parts_;
  std::array<char, 4096> discarded_;
};

}  // namespace assay
