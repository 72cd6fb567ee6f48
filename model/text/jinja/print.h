// Prints values as Python's str() and json.dumps() do.
#pragma once

#include <optional>
#include <string>

#include "model/text/jinja/value.h"

namespace turnout::jinja {

// A string is returned as it is. A printed list or mapping is marked throughout, as it may hold marked text.
Value ToString(const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

// The result is marked throughout.
Value ToJson(const Value& value, const JsonStyle& style);

}  // namespace turnout::jinja
