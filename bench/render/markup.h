#pragma once

#include <initializer_list>
#include <pugixml.hpp>
#include <string>
#include <utility>

// XML and HTML are built as trees and never pasted together, so no text can become a tag.
namespace assay::bench::render {

using Node = pugi::xml_node;
using Attributes = std::initializer_list<std::pair<const char*, std::string>>;

// Appends an element, and returns it.
Node add(Node parent, const char* tag, const std::string& text = "", Attributes attributes = {});

void add_text(Node parent, const std::string& text);

// `flags` are pugixml's pugi::format_*.
std::string serialized(const pugi::xml_document& document, unsigned flags);

}  // namespace assay::bench::render
