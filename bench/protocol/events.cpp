#include "bench/protocol/events.h"

namespace assay::bench {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Options, names, cases, shapes, dtypes, inputs, replay, model,
                                   originals, catalog, goldens, seed, size, device, backend, ranks,
                                   share_gpu, compiled, peers, candidates, imports, max_failures,
                                   rounds, budget)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Candidate, option, utility, target, name)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SoFar, finished, faults, failures, is_wrong, given_up, trials,
                                   choices, shrink_seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Job, options, step, scratch, external, grouped, candidate,
                                   is_baseline, library, checkout, old_checkout, only, so_far)

namespace event {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Task, name, rows, excuse)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Hello, rank, pid, token)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Listed, records)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Planned, environment, tasks, grouped, dropped)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Begun, task, row, limit)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Beat, collectives, waiting)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Loading, has_ended, facts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Part, about, choices)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Checked, check, bits)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Measured, measurement)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Counted, row, counts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Done, task)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Timed, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tried, signature)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Shrunk, note, saved, alone)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Refused, message)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Broken, message)

namespace {

template <std::size_t kIndex = 0>
std::optional<Event> decode_as(std::size_t index, const Json& fields) {
  if constexpr (kIndex == std::variant_size_v<Event>) {
    return std::nullopt;
  } else {
    if (index != kIndex) return decode_as<kIndex + 1>(index, fields);
    std::variant_alternative_t<kIndex, Event> event;
    if constexpr (!std::is_empty_v<decltype(event)>) fields.get_to(event);
    return event;
  }
}

}  // namespace

// Both ends are of one build, so an event's place in the variant names it.
Json encode(const Event& event) {
  const auto fields = []<typename Kind>(const Kind& some) {
    if constexpr (std::is_empty_v<Kind>) {
      return Json();
    } else {
      return Json(some);
    }
  };
  return Json::array({event.index(), std::visit(fields, event)});
}

std::optional<Event> decode(const Json& message) {
  try {
    return decode_as(message.at(0), message.at(1));
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

Json encode(const Job& job) { return job; }

Job decode_job(const Json& message) { return message; }

}  // namespace event
}  // namespace assay::bench
