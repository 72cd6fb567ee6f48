// Jinja's operators, including attribute access, indexing and slicing.
#pragma once

#include <string_view>

#include "model/text/jinja/value.h"

namespace turnout::jinja {

// One of + - * / // % ** ~.
Value Arithmetic(std::string_view op, const Value& left, const Value& right);
// One of == != < <= > >= in, and "not in".
bool Compare(std::string_view op, const Value& left, const Value& right);

// `object.name` tries methods before keys, and `object[key]` tries keys before methods. Both give undefined
// for what is missing, and fail if the object is undefined. `name` must outlive the result.
Value GetAttribute(const Value& object, std::string_view name);
Value GetItem(const Value& object, const Value& key);
Value Slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace turnout::jinja
