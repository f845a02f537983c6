#include "bench/supervise/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

namespace assay::bench {
namespace {

constexpr double kShortestSilence = 2;  // Several heartbeats.

}  // namespace

Watchdog::Watchdog(int ranks, double timeout, double now) : timeout_(timeout) {
  const double limit = std::max(timeout, kPreparationSeconds);
  ranks_.assign(ranks, Rank{.deadline = now + limit, .limit = limit});
}

void Watchdog::heard(int rank, const Json& event, double now) {
  Rank& state = ranks_.at(rank);
  state.last_heard = now;
  const std::string kind = event.at("event");
  if (kind == "begin") {
    state.task = event.at("task");
    state.row = event.at("row");
    state.limit = state.row.empty() ? std::max(timeout_, kPreparationSeconds)
                                    : event.at("limit").get<double>();
    state.deadline = now + state.limit;
    state.collectives = 0;
    state.waiting = false;
    ++state.steps;
  } else if (kind == "beat") {
    state.collectives = event.at("collectives");
    state.waiting = event.at("waiting");
  } else if (kind == "loading" || kind == "loaded") {
    state.loading = kind == "loading";
  } else if (kind == "broken") {
    state.error = event.at("message");
  } else if (kind == "bye") {
    state.finished = true;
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
    if (ranks_[rank].lost && ranks_[rank].error.empty()) return blame(rank, false, "crashed");
  }
  for (int rank = 0; rank < world; ++rank) {
    if (ranks_[rank].lost) return blame(rank, false, "stopped (" + ranks_[rank].error + ")");
  }
  for (int rank = 0; rank < world; ++rank) {
    const Rank& state = ranks_[rank];
    const double silence = std::max(timeout_, kShortestSilence);
    if (!state.finished && state.last_heard && now - *state.last_heard > silence) {
      return blame(rank, true, fmt::format("hung, silent for {:g} s,", silence));
    }
  }
  for (const Rank& state : ranks_) {
    if (state.finished || now <= state.deadline) continue;
    // The others wait for the hung rank in a collective or a barrier, so it is the one behind.
    const auto behind = std::min_element(ranks_.begin(), ranks_.end(), [](auto& a, auto& b) {
      return std::tie(a.finished, a.steps, a.collectives, a.waiting) <
             std::tie(b.finished, b.steps, b.collectives, b.waiting);
    });
    const char* what = behind->waiting ? "missed a collective, and the others hung" : "hung";
    return blame(static_cast<int>(behind - ranks_.begin()), true,
                 fmt::format("{} for {:g} s", what, state.limit));
  }
  return std::nullopt;
}

Fault Watchdog::blame(int rank, bool hang, const std::string& what) const {
  const Rank& state = ranks_[rank];
  const std::string place = state.loading        ? "while loading the candidate"
                            : state.task.empty() ? "while starting"
                                                 : "in " + state.task;
  return {
      hang,         rank, state.task, state.row, fmt::format("rank {} {} {}", rank, what, place),
      state.loading};
}

}  // namespace assay::bench
