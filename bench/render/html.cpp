#include <boost/algorithm/string/replace.hpp>
#include <string_view>

#include "bench/render/figures.h"
#include "bench/render/markup.h"
#include "bench/render/runs.h"
#include "bench/render/summary.h"
#include "bench/render/text.h"

// The part of the page that is readable without JavaScript is written here. The scripts in page/
// draw the rest from the page's data.
namespace assay::bench::render {
namespace {

// page/page.html with its style and scripts in place.
constexpr std::string_view kPage =
#include "page.inc"
    ;

constexpr std::size_t kItemsInView = 6;
constexpr std::size_t kNamesInView = 8;

// A list of which the first few items are in view, and the others a click away.
template <typename T, typename Fill>
void add_folded_list(Node parent, const char* id, const std::vector<T>& items, Fill fill) {
  if (items.empty()) return;
  const Node box = add(parent, "div", "", {{"id", id}});
  Node list = add(box, "ul", "", {{"class", "entries"}});
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (i == kItemsInView) {
      const Node rest = add(box, "details");
      add(rest, "summary", counted(items.size() - i, "more", "more"));
      list = add(rest, "ul", "", {{"class", "entries"}});
    }
    fill(add(list, "li"), items[i]);
  }
}

void fill_finding(Node item, const gate::Finding& finding) {
  const std::string standing = standing_of(finding);
  add(item, "span", standing, {{"class", "badge"}, {"data-state", standing}});
  const Node body = add(item, "div");
  const Node title = add(body, "p");
  add(title, "b", gate::name_of(finding.topic));
  add_text(title, " ");
  add(title, "code", finding.id);
  add(body, "p", finding.reason, {{"class", "reason"}});
  if (finding.waived) add(body, "p", "Waiver: " + *finding.waived, {{"class", "quiet"}});
  if (finding.repeat) add(body, "pre", *finding.repeat);
}

void add_fact(Node list, const std::string& name, const std::string& value) {
  add(list, "dt", name);
  add(list, "dd", value);
}

void add_verdict(Node parent, const Runs& runs) {
  const gate::Verdict& verdict = runs.verdict;
  const Node section = add(parent, "section", "", {{"id", "verdict"}});
  const Node banner = add(section, "header", "", {{"data-state", gate::name_of(verdict.code)}});
  const Node words = add(banner, "div");
  add(words, "h1", headline(verdict));
  for (const std::string& sentence : totals(runs)) add(words, "p", sentence);
  const Node facts = add(banner, "dl");
  add_fact(facts, "Report", runs.subject().description());
  add_fact(facts, "Baseline", runs.baseline ? runs.baseline->description() : "none");
  add_fact(facts, "Policy", runs.policy_file.empty() ? "default" : runs.policy_file);
  add_folded_list(section, "findings", verdict.findings, fill_finding);
  add_folded_list(section, "notes", verdict.notes, [](Node item, const std::string& note) {
    add(item, "span", "note", {{"class", "badge"}});
    add(item, "p", note);
  });
}

void fill_skips(Node item, const std::string& badge, const std::string& reason,
                const std::vector<std::string>& utilities) {
  add(item, "span", badge, {{"class", "badge"}, {"data-state", "skipped"}});
  const Node body = add(item, "div");
  add(body, "p", reason, {{"class", "reason"}});
  const std::string names = some_of(utilities, utilities.size());
  if (utilities.size() <= kNamesInView) {
    add(body, "p", names, {{"class", "quiet"}});
  } else {
    const Node folded = add(body, "details", "", {{"class", "quiet"}});
    add(folded, "summary", counted(utilities.size(), "utility", "utilities"));
    add(folded, "p", names);
  }
}

void add_never_checked(Node parent, const Report& report) {
  const Node section = add(parent, "section", "", {{"id", "never-checked"}});
  add(section, "h2", "Never checked");
  const Node list = add(section, "ul", "", {{"id", "gaps"}});
  for (const std::string& gap : gaps(report)) add(list, "li", gap);
  const Node rest = add(section, "div");
  if (const auto names = unchecked_utilities(report); !names.empty()) {
    fill_skips(add(add(rest, "ul", "", {{"class", "entries"}}), "li"), "unchecked",
               "No check of assay's own code ran for:", names);
  }
  const std::vector<Skips> groups = skips_by_reason(report);
  add_folded_list(rest, "skips", groups, [](Node item, const Skips& skips) {
    fill_skips(item, counted(skips.count, "skipped", "skipped"), skips.reason, skips.utilities);
  });
  if (groups.empty()) add(rest, "p", "No check was skipped.", {{"class", "quiet"}});
}

}  // namespace

std::string as_html(const Runs& runs) {
  constexpr unsigned kHtml =
      pugi::format_raw | pugi::format_no_declaration | pugi::format_no_empty_element_tags;
  pugi::xml_document title, summary;
  add(title, "title", "assay: " + headline(runs.verdict) + " · " + runs.subject().label());
  add_verdict(summary, runs);
  add_never_checked(summary, runs.subject().report);

  // Markers are comments, and no text from a report keeps its '<', so none can pose as a marker
  // or end the script that holds the data.
  std::string page(kPage);
  boost::replace_first(page, "<!--title-->", serialized(title, kHtml));
  boost::replace_first(page, "<!--summary-->", serialized(summary, kHtml));
  boost::replace_first(page, "<!--data-->",
                       boost::replace_all_copy(to_text(page_data(runs)), "<", "\\u003c"));
  return page;
}

}  // namespace assay::bench::render
