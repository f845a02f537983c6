#pragma once

namespace assay {

// A kernel's test links no Torch, so threads.cpp stands in for ATen's threads. It splits the work
// into this many ranges, and runs them last to first.
inline int threads = 1;

}  // namespace assay
