#include "bench/supervise/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

namespace assay::bench {
namespace {

constexpr double kShortestSilence = 2;  // Several heartbeats.

}  // namespace

Watchdog::Watchdog(int ranks, double timeout, double now)
    : ranks_(ranks, Rank{.begun = now}), timeout_(timeout) {}

void Watchdog::heard(int rank, const event::Event& event, double now) {
  Rank& state = ranks_.at(rank);
  state.last_heard = now;
  if (const auto* begun = std::get_if<event::Begun>(&event)) {
    state = {.task = begun->task,
             .row = begun->row,
             .steps = state.steps + 1,
             .loading = state.loading,
             .begun = now,
             .limit = begun->limit,
             .last_heard = now};
  } else if (const auto* beat = std::get_if<event::Beat>(&event)) {
    state.collectives = beat->collectives;
    state.waiting = beat->waiting;
  } else if (const auto* loading = std::get_if<event::Loading>(&event)) {
    state.loading = !loading->has_ended;
  } else if (const auto* broken = std::get_if<event::Broken>(&event)) {
    state.error = broken->message;
  }
  state.finished |= std::holds_alternative<event::Bye>(event);
}

void Watchdog::restart(double now) {
  for (Rank& state : ranks_) {
    state.begun = now;
    state.last_heard.reset();
  }
}

void Watchdog::lost(int rank) { ranks_.at(rank).lost = !ranks_.at(rank).finished; }

bool Watchdog::finished() const {
  return std::all_of(ranks_.begin(), ranks_.end(), [](const Rank& rank) { return rank.finished; });
}

std::optional<Fault> Watchdog::fault(double now) const {
  const int world = static_cast<int>(ranks_.size());
  // A rank that reports an error may only have lost its peer, so one that vanished comes first.
  for (int rank = 0; rank < world; ++rank) {
    if (ranks_[rank].lost && ranks_[rank].error.empty())
      return blame(rank, Kind::kCrash, "crashed");
  }
  for (int rank = 0; rank < world; ++rank) {
    if (ranks_[rank].lost) return blame(rank, Kind::kCrash, "stopped (" + ranks_[rank].error + ")");
  }
  for (int rank = 0; rank < world; ++rank) {
    const Rank& state = ranks_[rank];
    const double silence = std::max(timeout_, kShortestSilence);
    if (!state.finished && state.last_heard && now - *state.last_heard > silence) {
      return blame(rank, Kind::kHang, fmt::format("hung, silent for {:g} s,", silence));
    }
  }
  for (const Rank& state : ranks_) {
    const double limit = state.row.empty() ? std::max(timeout_, kPreparationSeconds)
                                           : state.limit.value_or(timeout_);
    if (state.finished || now <= state.begun + limit) continue;
    // The others wait for the hung rank in a collective or a barrier, so it is the one behind.
    const auto behind = std::min_element(ranks_.begin(), ranks_.end(), [](auto& a, auto& b) {
      return std::tie(a.finished, a.steps, a.collectives, a.waiting) <
             std::tie(b.finished, b.steps, b.collectives, b.waiting);
    });
    const char* what = behind->waiting ? "missed a collective, and the others hung" : "hung";
    return blame(static_cast<int>(behind - ranks_.begin()), Kind::kHang,
                 fmt::format("{} for {:g} s", what, limit));
  }
  return std::nullopt;
}

Fault Watchdog::blame(int rank, Kind kind, const std::string& what) const {
  const Rank& state = ranks_[rank];
  const std::string place = state.loading        ? "while loading the candidate"
                            : state.task.empty() ? "while starting"
                                                 : "in " + state.task;
  const std::string text = fmt::format("rank {} {} {}", rank, what, place);
  return {{state.loading ? Kind::kLoading : kind, text}, rank, state.task, state.row};
}

}  // namespace assay::bench
