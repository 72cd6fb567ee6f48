// Jinja's filters and tests, with Transformers' version of tojson.
#pragma once

#include <string_view>

#include "model/text/jinja/value.h"

namespace turnout::jinja {

using Filter = Value (*)(const Value& input, const Arguments& arguments);
using Test = bool (*)(const Value& input, const Arguments& arguments);

// Both fail on a name that is not supported.
Filter GetFilter(std::string_view name);
Test GetTest(std::string_view name);

}  // namespace turnout::jinja
