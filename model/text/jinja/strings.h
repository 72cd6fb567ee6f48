// Python's string methods. Results keep the marks of the bytes that they were made from.
#pragma once

#include <string_view>

#include "model/text/jinja/value.h"

namespace turnout::jinja {

using StringMethod = Value (*)(const MarkedText& self, const Arguments& arguments);

// Null if there is no such method.
StringMethod FindStringMethod(std::string_view name);

// Without the white space, by Python's definition, at that end.
std::string_view StripLeft(std::string_view text);
std::string_view StripRight(std::string_view text);

Value Join(const MarkedText& separator, const List& items);
// `format % values`, for %s, %d and %%.
Value FormatPercent(const MarkedText& format, const List& values);

}  // namespace turnout::jinja
