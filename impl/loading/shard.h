#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

// Which elements of a tensor a rank holds, by the rules of Torch's distribute_tensor.
namespace assay {

// One dimension of a device mesh, and the tensor's placement on it.
struct MeshAxis {
  static constexpr int64_t kReplicate = -1;

  int64_t size = 1;
  int64_t coordinate = 0;
  int64_t dim = kReplicate;  // The dimension of a Shard or a _StridedShard, from 0.
  int64_t split_factor = 1;  // Above 1 for a _StridedShard.
};

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// For each dimension of a row-major tensor, the ascending ranges of indices that are kept. The
// local tensor is their product, in order.
class Shard {
 public:
  // With no axes, the whole tensor. Throws std::invalid_argument for an axis that does not fit.
  explicit Shard(std::vector<int64_t> shape, std::span<const MeshAxis> axes = {});

  const std::vector<int64_t>& shape() const { return shape_; }
  std::vector<int64_t> local_shape() const;
  int64_t local_elements() const;

  // For a tensor stored in pieces. The piece is `range` of dimension `dim`; the result is this
  // rank's shard of that piece, which starts at `local_index(dim, range.begin)` in the local
  // tensor.
  Shard narrow(int64_t dim, Range range) const;
  int64_t local_index(int64_t dim, int64_t index) const;

  // Calls `visit` with the runs of stored elements that hold these elements of the local tensor, in
  // order. Both are counted in row-major order, and runs that touch are joined.
  void for_each_run(Range local, const std::function<void(Range)>& visit) const;

  // All the runs, in bytes from the start of the stored tensor.
  std::vector<Range> byte_ranges(int64_t element_size) const;

 private:
  std::vector<int64_t> shape_;
  std::vector<std::vector<Range>> kept_;
};

}  // namespace assay
