#pragma once

#include <cstddef>

namespace assay {

// Asks for huge pages under a large host buffer that is about to be written in full. Faulting in
// fresh memory 4 KiB at a time costs more than most kernels do. It is only a hint and cannot fail.
void prefer_huge_pages(void* data, size_t bytes);

}  // namespace assay
