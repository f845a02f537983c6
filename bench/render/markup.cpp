#include "bench/render/markup.h"

#include <sstream>

#include "bench/render/text.h"

namespace assay::bench::render {

Node add(Node parent, const char* tag, const std::string& text, Attributes attributes) {
  Node node = parent.append_child(tag);
  for (const auto& [name, value] : attributes) {
    node.append_attribute(name) = one_line(value).c_str();
  }
  add_text(node, text);
  return node;
}

void add_text(Node parent, const std::string& text) {
  if (!text.empty()) parent.append_child(pugi::node_pcdata).set_value(visible(text).c_str());
}

std::string serialized(const pugi::xml_document& document, unsigned flags) {
  std::ostringstream out;
  document.save(out, " ", flags, pugi::encoding_utf8);
  return std::move(out).str();
}

}  // namespace assay::bench::render
