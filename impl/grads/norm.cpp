// Each rank sums its gradients in a few sets, and all gather all summaries and merge them in one
// order, so they get the same bits. Sets with the same key are copies, and count once. That takes
// one collective if every rank has the same names. Otherwise sets might overlap in part, so the
// ranks compare names, and form the sets anew from the gradients that have the same holders.
#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <set>
#include <unordered_map>

#include "assay/grads/batches.h"
#include "assay/grads/grads.h"
#include "assay/grads/multi_tensor.h"
#include "assay/grads/summary.h"
#include "assay/operator/storage.h"

namespace assay {
namespace {

using at::Tensor;
using namespace grads;  // NOLINT(google-build-using-namespace): this file is part of that family.

using Sets = std::map<Hash, std::vector<const Part*>>;

// A mesh of three dimensions can split tensors in this many ways.
constexpr int64_t kSetsAtFirst = 8;

// Where the sums meet. Its type depends on the group alone: a rank with no gradients, or with
// offloaded ones, must use the same backend as the others.
at::Device meeting_device(c10::ArrayRef<Gradient> gradients, const Group& group) {
  if (world_size(group) == 1) return gradients.empty() ? at::kCPU : gradients[0].local.device();
  const std::vector<at::Device> served = group->getDeviceTypes();
  if (served.empty() || std::ranges::any_of(served, &at::Device::is_cpu)) return at::kCPU;
  for (const Gradient& gradient : gradients) {
    if (gradient.local.device().type() == served[0].type()) return gradient.local.device();
  }
  return group->getBoundDeviceId().value_or(served[0]);
}

Tensor distinct_numbers(const Tensor& local) {
  return numbers_of(may_repeat_indices(local) ? totals_of(local) : local);
}

// Terms may cancel, so they are summed across ranks, in float64, before they are squared.
Tensor norm_of_terms(const Gradient& gradient, at::Device device) {
  check_storage("grad_norm", "a gradient", gradient.local);
  const Tensor terms = numbers_of(gradient.local.to_dense().resolve_conj());
  Tensor squares = terms.new_zeros({}, at::kDouble);
  for_each_part(terms, [&](const Tensor& part) {
    if (part.numel() == 0) return;
    const Tensor sum = widened(part).to(part.is_cpu() ? device : part.device());
    for (const Group& peers : gradient.partial_over) all_reduce_sum(sum, peers);
    squares.add_(sum_of_squares(sum, 1.0).to(squares.device()));
  });
  return squares.sqrt_().div_(gradient.divisor);
}

// What comes before a rank's summaries.
struct Header {
  double counted;             // Its share of the squares of the gradients whose `copies` are given.
  double names;               // A hash of its names, and of how they fall into sets.
  double sets, parts, terms;  // How many it has. A term is a partial gradient in one group.
};

constexpr int64_t kHeaderLength = sizeof(Header) / sizeof(double);

// The two copies that are furthest apart.
struct Dispute {
  double disagreement = 0;
  int ranks[2] = {};
  Summary summaries[2] = {};
};

// What all ranks have said.
class Gathered {
 public:
  explicit Gathered(Tensor all) : all_(std::move(all)) {
    for (int rank = 0; rank < all_.size(0); ++rank) {
      squares_ += header(rank).counted;
      for (int64_t at = kHeaderLength; at < all_.size(1); at += kSummaryLength) {
        const auto summary = read<Summary>(rank, at);
        if (summary.key != 0) copies_[summary.key].emplace_back(rank, summary);
      }
    }
    for (const auto& [key, copies] : copies_) {
      double sum = 0;
      for (const auto& [rank, summary] : copies) sum += summary.squares;
      squares_ += sum / static_cast<double>(copies.size());
    }
  }

  double norm() const { return std::sqrt(squares_); }

  int64_t most(double Header::* field) const {
    double found = 0;
    for (int rank = 0; rank < all_.size(0); ++rank) found = std::max(found, header(rank).*field);
    return static_cast<int64_t>(found);
  }

  bool is_complete() const {
    for (int rank = 1; rank < all_.size(0); ++rank) {
      if (header(rank).names != header(0).names) return false;
    }
    return most(&Header::terms) == 0 && most(&Header::sets) <= kSetsAtFirst;
  }

  Dispute dispute() const {
    Dispute worst;
    if (!std::isfinite(squares_)) return worst;
    for (const auto& [key, copies] : copies_) {
      const auto& [first_rank, first] = copies.front();
      for (const auto& [rank, other] : std::span(copies).subspan(1)) {
        const double found = first.disagreement(other, norm());
        if (found > worst.disagreement) worst = {found, {first_rank, rank}, {first, other}};
      }
    }
    return worst;
  }

 private:
  template <typename Fields>
  Fields read(int rank, int64_t at) const {
    Fields fields;
    std::memcpy(&fields, all_.const_data_ptr<double>() + rank * all_.size(1) + at, sizeof(fields));
    return fields;
  }

  Header header(int rank) const { return read<Header>(rank, 0); }

  Tensor all_;
  double squares_ = 0;
  std::map<double, std::vector<std::pair<int, Summary>>> copies_;
};

class Norm {
 public:
  Norm(c10::ArrayRef<Gradient> gradients, const Group& group)
      : group_(group), device_(meeting_device(gradients, group)) {
    Batches counted;
    std::unordered_map<Hash, int64_t> seen;
    for (const Gradient& gradient : gradients) {
      const bool is_partial = !gradient.partial_over.empty();
      if (gradient.copies != Gradient::kReplicated && !is_partial) {
        counted.add(distinct_numbers(gradient.local), 1.0 / static_cast<double>(gradient.copies));
        continue;
      }
      Hash name = std::hash<std::string>()(gradient.name);
      if (gradient.split == 0) {
        for (const int64_t size : gradient.local.sizes()) name = hash_of(name, size);
      }
      name = hash_of(name, seen[name]++);
      if (is_partial) {
        partials_.push_back({&gradient, {}, name});
      } else {
        parts_.push_back({&gradient, distinct_numbers(gradient.local), name});
      }
    }
    counted_ = counted.sum_of_squares(device_);
  }

  double find() {
    Gathered all = gather(by_layout(), kSetsAtFirst);
    const int64_t most_parts = all.most(&Header::parts);
    if (!all.is_complete()) {
      if (const int64_t terms = all.most(&Header::terms); terms > 0) sum_terms(terms);
      const auto [sets, most_sets] = by_holders(most_parts);
      all = gather(sets, most_sets);
    }
    if (all.dispute().disagreement > 1) refuse(most_parts);
    return all.norm();
  }

 private:
  Sets by_layout() const {
    Sets sets;
    for (const Part& part : parts_) {
      // By width too, so that 16-bit gradients do not loosen the comparison of the others.
      const Gradient& gradient = *part.gradient;
      sets[hash_of(hash_of(gradient.split, gradient.shard), gradient.local.element_size())]
          .push_back(&part);
    }
    return sets;
  }

  // By the width that each holder has, too. Also gives the most sets that any rank has.
  std::pair<Sets, int64_t> by_holders(int64_t most_parts) const {
    std::vector<int64_t> mine;
    for (const Part& part : parts_) {
      mine.insert(mine.end(),
                  {static_cast<int64_t>(part.id()), part.gradient->local.element_size()});
    }
    const Tensor all = gather_padded(mine, 2 * most_parts).view({world_size(group_), -1, 2});
    const auto held = all.accessor<int64_t, 3>();
    std::unordered_map<Hash, Hash> holders;
    for (int64_t rank = 0; rank < held.size(0); ++rank) {
      for (int64_t i = 0; i < most_parts && held[rank][i][0] != 0; ++i) {
        Hash& ranks = holders[held[rank][i][0]];
        ranks = hash_of(hash_of(ranks, rank), held[rank][i][1]);
      }
    }
    int64_t most_sets = 0;
    for (int64_t rank = 0; rank < held.size(0); ++rank) {
      std::set<Hash> theirs;
      for (int64_t i = 0; i < most_parts && held[rank][i][0] != 0; ++i) {
        theirs.insert(holders[held[rank][i][0]]);
      }
      most_sets = std::max(most_sets, std::ssize(theirs));
    }
    Sets sets;
    for (const Part& part : parts_) sets[holders[part.id()]].push_back(&part);
    return {sets, most_sets};
  }

  // From here on, a partial gradient is one number: the norm of its sum.
  void sum_terms(int64_t most_terms) {
    require_all_terms(most_terms);
    for (Part& part : partials_) {
      part.numbers = norm_of_terms(*part.gradient, device_);
      if (part.gradient->copies == Gradient::kReplicated) {
        parts_.push_back(part);
      } else {
        counted_ = counted_ + part.numbers.square().div(part.gradient->copies).to(device_);
      }
    }
  }

  // Every rank raises, where summing would leave some waiting for ever.
  void require_all_terms(int64_t most_terms) const {
    std::vector<int64_t> mine;
    for (const Part& part : partials_) {
      for (const Group& peers : part.gradient->partial_over) {
        const Hash of_group = peers ? std::hash<std::string>()(peers->getGroupName()) : 0;
        mine.insert(mine.end(),
                    {static_cast<int64_t>(hash_of(part.id(), of_group)), world_size(peers)});
      }
    }
    const Tensor all = gather_padded(mine, 2 * most_terms).view({-1, 2});
    const auto terms = all.accessor<int64_t, 2>();
    std::map<std::pair<int64_t, int64_t>, int64_t> holders;
    for (int64_t i = 0; i < terms.size(0); ++i) {
      if (terms[i][0] != 0) ++holders[{terms[i][0], terms[i][1]}];
    }
    for (const auto& [term, count] : holders) {
      TORCH_CHECK(count % term.second == 0, "grad_norm: needs a partial gradient on all ",
                  term.second, " ranks that it is summed over, got one on ", count % term.second);
    }
  }

  // Compares the gradients one by one, to name the worst.
  [[noreturn]] void refuse(int64_t most_parts) {
    Sets alone;
    for (const Part& part : parts_) alone[part.id()] = {&part};
    const Dispute worst = gather(alone, most_parts).dispute();
    std::string subject = "a gradient";
    for (const auto& [id, parts] : alone) {
      const std::string& name = parts[0]->gradient->name;
      if (static_cast<double>(key_of(parts)) != worst.summaries[0].key || name.empty()) continue;
      subject = "the gradient of '" + name + "'";
    }
    C10_THROW_ERROR(
        ValueError,
        c10::str(
            "grad_norm: needs equal copies of ", subject, " on ranks ", worst.ranks[0], " and ",
            worst.ranks[1], ", got values that differ by more than rounding, with norms of ",
            std::sqrt(worst.summaries[0].squares), " and ", std::sqrt(worst.summaries[1].squares),
            ". If they are copies, reduce the gradients first. If they are different "
            "parameters of one name, declare pipeline stages with pipeline_stage=, and experts "
            "with per_rank= (in C++, with Gradient::shard)"));
  }

  Tensor gather_padded(std::vector<int64_t> mine, int64_t length) const {
    mine.resize(std::max<int64_t>(length, 2));
    return all_gather(at::tensor(mine).to(device_), group_).cpu();
  }

  // Every rank sends `room` summaries, or that many zeros.
  Gathered gather(const Sets& sets, int64_t room) {
    uint64_t names = 0;
    for (const auto& [layout, parts] : sets) {
      uint64_t sum = 0;
      for (const Part* part : parts) sum += part->name;
      names += hash_of(sum, 0);
    }
    Header header{.names = static_cast<double>(hash_of(names, 0)),
                  .sets = static_cast<double>(sets.size()),
                  .parts = static_cast<double>(parts_.size() + partials_.size())};
    for (const Part& part : partials_)
      header.terms += static_cast<double>(part.gradient->partial_over.size());

    Tensor mine = at::zeros({kHeaderLength + room * kSummaryLength}, at::kDouble);
    std::memcpy(mine.mutable_data_ptr(), &header, sizeof(header));
    mine = mine.to(device_, /*non_blocking=*/true);
    mine[0].copy_(counted_);
    int64_t at = kHeaderLength;
    for (const auto& [layout, parts] : sets) {
      if (std::ssize(sets) > room) break;
      Tensor& summary = summaries_[key_of(parts)];
      if (!summary.defined()) summary = summarize(parts, device_);
      mine.narrow(0, std::exchange(at, at + kSummaryLength), kSummaryLength).copy_(summary);
    }
    return Gathered(all_gather(mine, group_).cpu());
  }

  Group group_;
  at::Device device_;
  Tensor counted_;
  std::vector<Part> parts_, partials_;
  std::map<Hash, Tensor> summaries_;  // So that a set that is formed again is not read again.
};

}  // namespace

double grad_norm(c10::ArrayRef<Gradient> gradients, const Group& group) {
  for (const Gradient& gradient : gradients) {
    TORCH_CHECK_VALUE(gradient.local.defined(), "grad_norm: needs tensors, got an undefined one");
    TORCH_CHECK_VALUE(
        gradient.copies >= 0 && gradient.copies <= world_size(group) && gradient.divisor > 0,
        "grad_norm: needs at most ", world_size(group), " copies and a positive divisor, got ",
        gradient.copies, " and ", gradient.divisor);
  }
  const at::NoGradGuard no_grad;
  if (world_size(group) > 1) return Norm(gradients, group).find();

  const at::Device device = meeting_device(gradients, group);
  Batches all;
  for (const Gradient& gradient : gradients) {
    all.add(gradient.partial_over.empty() ? distinct_numbers(gradient.local)
                                          : norm_of_terms(gradient, device));
  }
  return std::sqrt(all.sum_of_squares(device).item<double>());
}

}  // namespace assay
