// Reads JSON into template values, keeping the order of keys.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "model/text/jinja/value.h"

namespace turnout::jinja {

// Every string in the result is marked. An error never quotes the input.
absl::StatusOr<Value> ParseJson(std::string_view json);

}  // namespace turnout::jinja
