#include "assay/kernel/huge_pages.h"

#include <sys/mman.h>

#include <memory>

namespace assay {

void prefer_huge_pages(void* data, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  // Only pages wholly inside the buffer are advised, so the process grows no larger for it.
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

}  // namespace assay
