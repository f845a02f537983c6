#pragma once

#include <variant>

#include "bench/protocol/job.h"
#include "bench/report/report.h"

// What a worker tells the supervisor.
namespace assay::bench::event {

struct Task {
  std::string name;
  std::vector<Row> rows;
  std::string excuse;  // Why a candidate cannot fail it, if it cannot.
};

// clang-format off
struct Hello { int rank = 0, pid = 0; std::string token; };  // First of all.
struct Listed { Json records; };
// `grouped` wait for ranks. Only a baseline's own catalog has the `dropped`.
struct Planned { Json environment; std::vector<Task> tasks; std::vector<Row> grouped, dropped; };
// A step starts: a contender's, or with no row the harness's own. `limit` replaces the timeout.
struct Begun { std::string task, row; std::optional<double> limit; };
struct Beat { std::int64_t collectives = 0; bool waiting = false; };
// Around the import of a candidate. `facts` are for the report's environment.
struct Loading { bool has_ended = false; Json facts; };
struct Part { std::string about, choices; };  // The next input of a described case.
// `bits` is a digest of the result that every rank must share, or empty.
struct Checked { Check check; std::string bits; };
struct RightSoFar {};  // A candidate is timed next.
struct Measured { Measurement measurement; };
struct Counted { std::string row; Counts counts; };  // More counts for a measurement.
struct Done { std::string task; };
struct Timed { double seconds = 0; };     // The answer to a turn.
struct Tried { std::string signature; };  // While shrinking: how one more input failed.
// `alone` is whether the case failed with no other before it.
struct Shrunk { std::string note; bool saved = false, alone = true; };
struct Refused { std::string message; };  // Bad input: the run ends with exit code 2.
struct Broken { std::string message; };   // An error outside any check, such as a lost peer.
struct Bye {};
// clang-format on

using Event = std::variant<Hello, Listed, Planned, Begun, Beat, Loading, Part, Checked, RightSoFar,
                           Measured, Counted, Done, Timed, Tried, Shrunk, Refused, Broken, Bye>;

Json encode(const Event& event);
Json encode(const Job& job);
// Nothing for what is no event.
std::optional<Event> decode(const Json& message);
Job decode_job(const Json& message);

}  // namespace assay::bench::event
