#pragma once

#include <deque>
#include <string>
#include <vector>

#include "assay/loading/checkpoint.h"
#include "assay/loading/key_matcher.h"

// Tensors that transformers stores in another form than its models hold.
namespace assay::python {

// A checkpoint's tensor, and what the model uses it for.
struct Source {
  std::string key;
  const CheckpointTensor* tensor = nullptr;
  KeyMatch match;

  const std::vector<int64_t>& shape() const { return tensor->stored.shape; }
};

using Sources = std::vector<Source>;

// A stored tensor, and the box of a model's tensor that it fills.
struct Piece {
  const CheckpointTensor* source = nullptr;
  std::vector<std::pair<int64_t, Range>> box;  // Dimensions that are not listed are whole.
};

// These two take the sources that one converter has matched to one name.

// Whether the converter only places them side by side, so that each can be read shard by shard.
bool is_assembly(const Sources& sources);

// For any other converter: its results, which transformers' own operations compute from whole
// tensors when they are read. `results` owns them. Throws CheckpointError if the shapes do not
// suit.
Sources convert_whole(const ModelState& state, const Sources& sources,
                      std::deque<CheckpointTensor>& results);

// Where each source goes in the weight. Throws CheckpointError unless they fill it exactly.
std::vector<Piece> pieces_of(const Weight& weight, const Sources& sources);

}  // namespace assay::python
