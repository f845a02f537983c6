#pragma once

#include <cstddef>
#include <memory>
#include <random>
#include <vector>

namespace assay::bench {

// Moves the places where malloc will put a call's temporaries. How well they fit the caches depends
// on those places, which would otherwise be the same for a whole process, and others in the next.
class HeapShuffle {
 public:
  // Maps the pages that the temporaries may be pushed onto, so that no call pays for them.
  HeapShuffle();

  // Gives back the blocks that it holds, and takes others of random sizes.
  void shuffle();

 private:
  std::mt19937 random_;
  std::vector<std::unique_ptr<std::byte[]>> held_;
};

}  // namespace assay::bench
