#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

// Merging low-rank adapters into a weight, in place and with no temporary of its size. A weight is
// a matrix of outputs by inputs, with any strides: pass the transpose of one stored the other way.
namespace assay {

// weight = factor[:, None] * weight + scale * (b @ a), summed in float32 (float64 for a float64
// weight) and rounded once. The dtypes may differ. This is torch.ops.assay.lora_merge_.
void lora_merge_(const at::Tensor& weight, const at::Tensor& b, const at::Tensor& a, double scale,
                 const std::optional<at::Tensor>& factor = std::nullopt);

// Merging it makes a weight factor[:, None] * (weight + scale * (b @ a)).
struct Adapter {
  at::Tensor b;  // outputs x rank.
  at::Tensor a;  // rank x inputs.
  double scale = 1;
  at::Tensor factor;  // DoRA's magnitude over its norm, for each output. Undefined for plain LoRA.
};

// Of a tensor's bits, shape and dtype, and the same on every device. It waits for the device.
uint64_t checksum(const at::Tensor& tensor);

// What subtraction cannot give back of a weight, because the merge rounded it.
struct Remainder {
  at::Tensor mask;    // A bit for each element.
  at::Tensor values;  // Of the marked elements, before the merge.
  // A factor leaves many elements a few units off. So with one, each marked element has that
  // distance in a byte, and only those that are further off have a value.
  at::Tensor distances;
  uint64_t merged = 0;    // The checksum of the merged weight.
  uint64_t operands = 0;  // As LoraUpdate::operands gave it.
};

// Any number of merges and unmerges, composed so that the weight is rounded once for them all.
class LoraUpdate {
 public:
  // `weight` shares its memory with the caller's. Only `apply` changes it.
  explicit LoraUpdate(at::Tensor weight);

  void merge(const Adapter& adapter);
  // Undoes `merge`, so the adapter merged last goes first.
  void unmerge(const Adapter& adapter);

  void apply() const;
  // Gives the same bits as `apply`. It waits for the device.
  Remainder apply_reversibly() const;
  // Restores every bit, provided that the remainder's two checksums still hold.
  void revert(const Remainder& remainder) const;
  // A checksum of the adapters, with their scales and factors.
  uint64_t operands() const;
  // Of each row that `apply` would leave, before rounding.
  at::Tensor norms() const;
  // Whether all that `apply` would leave is finite. It waits for the device.
  bool stays_finite() const;

 private:
  // Rounds to `dtype` and calls `body(result, its first row)`, a part at a time.
  template <typename Body>
  void preview(at::ScalarType dtype, const Body& body) const;
  void multiply(const at::Tensor& factor);
  // The terms as one, whose `factor` applies to the weight alone.
  Adapter joined() const;

  at::Tensor weight_;
  at::Tensor factor_;
  std::vector<Adapter> terms_;  // Here a `factor` applies to its own product alone.
};

}  // namespace assay
