#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>

#include "bench/render/markup.h"
#include "bench/render/runs.h"
#include "bench/render/summary.h"

namespace assay::bench::render {
namespace {

Node add_case(Node suite, const std::string& name) {
  return add(
      suite, "testcase", "",
      {{"classname", fmt::format("assay.{}", suite.attribute("name").value())}, {"name", name}});
}

// Some viewers show only the message and others only the body, so both have the reason.
void add_problem(Node test, const char* tag, const std::string& type, const std::string& reason,
                 const std::optional<std::string>& repeat) {
  add(test, tag, reason + (repeat ? "\nrepeat: " + *repeat : ""),
      {{"type", type}, {"message", reason}});
}

void add_gate(Node root, const Runs& runs) {
  const gate::Verdict& verdict = runs.verdict;
  const Node suite = add(root, "testsuite", "", {{"name", "gate"}});
  const Node properties = add(suite, "properties");
  const auto property = [&](const std::string& name, const std::string& value) {
    add(properties, "property", "", {{"name", name}, {"value", value}});
  };
  property("verdict", gate::name_of(verdict.code));
  property("report", runs.subject().description());
  property("baseline", runs.baseline ? runs.baseline->description() : "none");

  std::map<std::string, int> uses;  // Viewers merge cases of one name.
  for (const gate::Finding& finding : verdict.findings) {
    const std::string topic = gate::name_of(finding.topic);
    std::string name = finding.id.empty() ? topic : fmt::format("{}: {}", topic, finding.id);
    if (const int use = ++uses[name]; use > 1) name += fmt::format(" ({})", use);
    const Node test = add_case(suite, name);
    if (finding.waived) {
      add(test, "skipped", "",
          {{"message", fmt::format("waived ({}): {}", *finding.waived, finding.reason)}});
    } else {
      add_problem(test, finding.code == kFailed ? "failure" : "error", topic, finding.reason,
                  finding.repeat);
    }
  }

  std::vector<std::string> lines = totals(runs);
  lines.insert(lines.end(), verdict.notes.begin(), verdict.notes.end());
  for (const std::string& gap : gaps(runs.subject().report))
    lines.push_back("Never checked: " + gap);
  add(suite, "system-out", fmt::format("{}", fmt::join(lines, "\n")));
}

void add_checks(Node root, const Report& report) {
  std::map<std::string, Node> suites;
  for (const Check& check : report.checks) {
    Node& suite = suites[check.row.utility];
    if (!suite) suite = add(root, "testsuite", "", {{"name", check.row.utility}});
    const Node test = add_case(suite, check.row.id());
    if (check.status == Status::kPass) continue;
    if (check.status == Status::kSkipped) {
      add(test, "skipped", "", {{"message", check.reason}});
    } else if (check.status == Status::kDiverges) {
      add(test, "system-out", "The original is wrong here, as declared: " + check.reason);
    } else if (!check.row.is_judged()) {
      add(test, "system-out", "Wrong, but only a yardstick: " + check.reason);
    } else {
      add_problem(test, "failure", "check", check.reason, check.repeat);
    }
  }
}

// Counted from the tree, so that the totals cannot disagree with the cases.
void add_counts(Node node) {
  for (const auto& [name, tag] : {std::pair("tests", "testcase"),
                                  {"failures", "failure"},
                                  {"errors", "error"},
                                  {"skipped", "skipped"}}) {
    node.append_attribute(name) = node.select_nodes(fmt::format(".//{}", tag).c_str()).size();
  }
}

}  // namespace

std::string as_junit(const Runs& runs) {
  pugi::xml_document document;
  Node root = add(document, "testsuites", "", {{"name", "assay"}});
  add_gate(root, runs);
  add_checks(root, runs.subject().report);
  add_counts(root);
  root.remove_attribute("skipped");  // Jenkins' xUnit schema allows it only on a suite.
  for (const Node suite : root.children()) add_counts(suite);
  return serialized(document, pugi::format_indent);
}

}  // namespace assay::bench::render
