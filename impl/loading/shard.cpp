#include "assay/loading/shard.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace assay {
namespace {

int64_t count(const std::vector<Range>& ranges) {
  int64_t total = 0;
  for (const Range& range : ranges) total += range.size();
  return total;
}

// As torch.chunk: all parts but the last have the rounded-up size, so later ones may be empty.
Range chunk(Range whole, int64_t parts, int64_t index) {
  const int64_t step = whole.size() / parts + (whole.size() % parts != 0);
  const auto bound = [&](int64_t part) {
    return whole.begin + std::min(whole.size(), step * part);
  };
  return {bound(index), bound(index + 1)};
}

// Appends the indices that stand at `positions` in the sequence `ranges`.
void take(const std::vector<Range>& ranges, Range positions, std::vector<Range>& out) {
  int64_t passed = 0;
  for (const Range& range : ranges) {
    const Range part{range.begin + std::max<int64_t>(0, positions.begin - passed),
                     range.begin + std::min(range.size(), positions.end - passed)};
    passed += range.size();
    if (part.size() <= 0) continue;
    if (!out.empty() && out.back().end == part.begin) {
      out.back().end = part.end;
    } else {
      out.push_back(part);
    }
  }
}

// The kept indices from the one at `position` to the end of its range.
Range from_position(const std::vector<Range>& ranges, int64_t position) {
  for (const Range& range : ranges) {
    if (position < range.size()) return {range.begin + position, range.end};
    position -= range.size();
  }
  throw std::out_of_range("Shard: an element is outside the local tensor");
}

}  // namespace

Shard::Shard(std::vector<int64_t> shape, std::span<const MeshAxis> axes)
    : shape_(std::move(shape)) {
  for (const int64_t size : shape_) {
    if (size < 0) throw std::invalid_argument("Shard: a size is negative");
    kept_.push_back(size > 0 ? std::vector{Range{0, size}} : std::vector<Range>{});
  }
  // Each axis splits what the axes before it left.
  for (const MeshAxis& axis : axes) {
    if (axis.coordinate < 0 || axis.coordinate >= axis.size || axis.split_factor < 1 ||
        axis.dim < MeshAxis::kReplicate || axis.dim >= std::ssize(shape_)) {
      using std::to_string;
      throw std::invalid_argument(
          "Shard: cannot take part " + to_string(axis.coordinate) + " of " + to_string(axis.size) +
          ", with a split factor of " + to_string(axis.split_factor) + ", along dimension " +
          to_string(axis.dim) + " of a tensor with " + to_string(shape_.size()));
    }
    if (axis.dim == MeshAxis::kReplicate) continue;
    const Range all{0, count(kept_[axis.dim])};
    std::vector<Range> mine;
    for (int64_t piece = 0; piece < std::min(axis.split_factor, all.size()); ++piece) {
      const Range positions = chunk(all, axis.split_factor, piece);
      take(kept_[axis.dim], chunk(positions, axis.size, axis.coordinate), mine);
    }
    kept_[axis.dim] = std::move(mine);
  }
}

std::vector<int64_t> Shard::local_shape() const {
  std::vector<int64_t> sizes(kept_.size());
  std::transform(kept_.begin(), kept_.end(), sizes.begin(), count);
  return sizes;
}

int64_t Shard::local_elements() const {
  if (std::any_of(kept_.begin(), kept_.end(), [](auto& kept) { return kept.empty(); })) return 0;
  int64_t elements = 1;
  for (const auto& kept : kept_) elements *= count(kept);
  return elements;
}

int64_t Shard::local_index(int64_t dim, int64_t index) const {
  int64_t before = 0;
  for (const Range& range : kept_.at(dim)) {
    before += std::clamp<int64_t>(index - range.begin, 0, range.size());
  }
  return before;
}

Shard Shard::narrow(int64_t dim, Range range) const {
  if (range.begin < 0 || range.size() < 0 || range.end > shape_.at(dim)) {
    throw std::invalid_argument("Shard: a piece is outside the tensor");
  }
  Shard piece = *this;
  piece.shape_[dim] = range.size();
  std::vector<Range>& kept = piece.kept_[dim];
  kept.clear();
  take(kept_[dim], {local_index(dim, range.begin), local_index(dim, range.end)}, kept);
  for (Range& part : kept) part = {part.begin - range.begin, part.end - range.begin};
  return piece;
}

void Shard::for_each_run(Range local, const std::function<void(Range)>& visit) const {
  if (local.size() <= 0) return;
  if (local.begin < 0 || local.end > local_elements()) {
    throw std::out_of_range("Shard: an element is outside the local tensor");
  }
  // Below the last dimension that is split, the local tensor is made of whole stored blocks.
  const std::vector<int64_t> sizes = local_shape();
  int64_t split = std::ssize(sizes) - 1, block = 1;
  for (; split >= 0 && sizes[split] == shape_[split]; --split) block *= shape_[split];
  if (split < 0) return visit(local);

  Range run;
  for (int64_t next = local.begin; next < local.end;) {
    int64_t position = next / block;
    const Range blocks = from_position(kept_[split], position % sizes[split]);
    int64_t begin = blocks.begin * block + next % block;
    int64_t stride = block;
    for (int64_t dim = split; dim > 0; --dim) {
      position /= sizes[dim];
      stride *= shape_[dim];
      begin += from_position(kept_[dim - 1], position % sizes[dim - 1]).begin * stride;
    }
    const int64_t length = std::min(local.end - next, blocks.size() * block - next % block);
    if (begin != run.end) {
      if (run.size() > 0) visit(run);
      run.begin = begin;
    }
    run.end = begin + length;
    next += length;
  }
  visit(run);
}

std::vector<Range> Shard::byte_ranges(int64_t element_size) const {
  std::vector<Range> ranges;
  for_each_run({0, local_elements()}, [&](Range run) {
    ranges.push_back({run.begin * element_size, run.end * element_size});
  });
  return ranges;
}

}  // namespace assay
