#include "model/text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/numeric/int128.h"
#include "absl/strings/match.h"
#include "model/text/jinja/strings.h"
#include "model/text/utf8.h"

namespace turnout::jinja {
namespace {

using enum Value::Type;

Value Narrow(absl::int128 value) {
  if (value != static_cast<int64_t>(value)) Fail("an integer does not fit in 64 bits");
  return Value::Int(static_cast<int64_t>(value));
}

Value IntegerArithmetic(std::string_view op, absl::int128 a, absl::int128 b) {
  if (op == "+") return Narrow(a + b);
  if (op == "-") return Narrow(a - b);
  if (op == "*") return Narrow(a * b);
  if (op == "**") {
    // Past 64 factors, only 0, 1 and -1 do not overflow, and for those only the parity matters.
    Value power = Value::Int(1);
    for (absl::int128 i = b > 64 ? 64 + b % 2 : b; i > 0; --i) power = Narrow(a * power.integer());
    return power;
  }
  const absl::int128 floor = a / b - (a % b != 0 && (a < 0) != (b < 0));
  return Narrow(op == "//" ? floor : a - floor * b);
}

double FloatArithmetic(std::string_view op, double a, double b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "/") return a / b;
  if (op == "**") return std::pow(a, b);
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == "%" ? remainder : std::round((a - remainder) / b);
}

Value Repeat(const Value& sequence, int64_t count) {
  const size_t size = sequence.is_string() ? sequence.str().size() : sequence.list().size();
  if (size == 0) return sequence;
  if (absl::int128(count) * size > (sequence.is_string() ? kMaxTextBytes : kMaxItems))
    Fail("a repetition is too long");
  if (sequence.is_string()) {
    MarkedText text;
    for (int64_t i = 0; i < count; ++i) text.Append(sequence.text());
    return Value(std::move(text));
  }
  List items;
  for (int64_t i = 0; i < count; ++i)
    items.insert(items.end(), sequence.list().begin(), sequence.list().end());
  return Value(std::move(items), sequence.type());
}

bool Contains(const Value& container, const Value& item) {
  if (container.is_string()) return absl::StrContains(container.str(), item.str());
  if (container.is(kDict)) return container.dict().Find(item) != nullptr;
  const Value items = container.Items();
  return std::ranges::find(items.list(), item) != items.list().end();
}

using DictMethod = Value (*)(const Value& self, const Arguments& arguments);

constexpr std::pair<std::string_view, DictMethod> kDictMethods[] = {
    {"get",
     [](const Value& self, const Arguments& arguments) {
       const Value* found = self.dict().Find(arguments.Get(0, "key"));
       return found != nullptr ? *found : arguments.Get(1, "default", Value::None());
     }},
    {"items", [](const Value& self, const Arguments&) { return Value(self.dict().Pairs()); }},
    {"keys", [](const Value& self, const Arguments&) { return self.Items(); }},
    {"values",
     [](const Value& self, const Arguments&) {
       List values;
       for (const auto& entry : self.dict().entries()) values.push_back(entry.second);
       return Value(std::move(values));
     }},
};

// A method bound to `object`, or an attribute of a namespace.
std::optional<Value> FindAttribute(const Value& object, std::string_view name) {
  if (!object.defined()) object.FailAs("an object");
  if (const StringMethod method = object.is_string() ? FindStringMethod(name) : nullptr) {
    return Value::Callable([=](const Arguments& arguments) { return method(object.text(), arguments); });
  }
  if (const DictMethod method = object.is(kDict) ? FindByName(kDictMethods, name) : nullptr) {
    return Value::Callable([=](const Arguments& arguments) { return method(object, arguments); }, &object);
  }
  if (const Value* value = object.is(kNamespace) ? object.attributes().Find(name) : nullptr) return *value;
  return std::nullopt;
}

// Characters [begin, end) of a string.
Value Substring(const MarkedText& text, int64_t begin, int64_t end) {
  size_t first = 0;
  for (int64_t i = 0; i < begin; ++i) NextChar(text.str(), first);
  size_t last = first;
  for (int64_t i = begin; i < end; ++i) NextChar(text.str(), last);
  return Value(text.Slice(first, last));
}

}  // namespace

Value Arithmetic(std::string_view op, const Value& left, const Value& right) {
  if (op == "~") return Join({}, {left, right});
  if (op == "+" && left.is_string()) return Join({}, {left, right.is_string() ? right : Value(right.text())});
  if (op == "+" && left.is_list()) {
    List items = left.list();
    items.insert(items.end(), right.list().begin(), right.list().end());
    return Value(std::move(items), left.type());
  }
  if (op == "*" && (left.is_string() || left.is_list())) return Repeat(left, right.integer());
  if (op == "*" && (right.is_string() || right.is_list())) return Repeat(right, left.integer());
  if (op == "%" && left.is_string())
    return FormatPercent(left.text(), right.is(kTuple) ? right.list() : List{right});
  if ((op[0] == '/' || op == "%") && right.number() == 0) Fail("division by zero");
  if (left.is_integral() && right.is_integral() && op != "/" && (op != "**" || right.integer() >= 0)) {
    return IntegerArithmetic(op, left.integer(), right.integer());
  }
  return Value::Float(FloatArithmetic(op, left.number(), right.number()));
}

bool Compare(std::string_view op, const Value& left, const Value& right) {
  if (op == "==") return left == right;
  if (op == "!=") return left != right;
  if (op == "<") return left < right;
  if (op == ">") return right < left;
  if (op == "<=") return !(right < left);
  if (op == ">=") return !(left < right);
  return Contains(right, left) == (op == "in");
}

Value GetAttribute(const Value& object, std::string_view name) {
  if (std::optional<Value> attribute = FindAttribute(object, name)) return *std::move(attribute);
  const Value* item = object.is(kDict) ? object.dict().Find(name) : nullptr;
  return item != nullptr ? *item : Value::Undefined(name);
}

Value GetItem(const Value& object, const Value& key) {
  if (!object.defined()) object.FailAs("an object");
  if (object.is(kDict) && !key.is_list() && !key.is(kDict)) {
    if (const Value* item = object.dict().Find(key)) return *item;
  }
  if (key.is_string()) return FindAttribute(object, key.str()).value_or(Value());
  if (!key.is_integral() || !(object.is_list() || object.is_string())) return {};
  const int64_t length = object.Length();
  const int64_t index = key.integer() < 0 ? key.integer() + length : key.integer();
  if (index < 0 || index >= length) return {};
  return object.is_list() ? object.list()[index] : Substring(object.text(), index, index + 1);
}

Value Slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_string() && !object.is_list()) object.FailAs("a string or a list to slice");
  const int64_t length = object.Length();
  const int64_t stride = step.present() ? std::clamp(step.integer(), -length - 1, length + 1) : 1;
  if (stride == 0) Fail("a slice's step is zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + length;
  const auto bound = [&](const Value& given, int64_t fallback) {
    if (!given.present()) return fallback;
    return std::clamp(given.integer() < 0 ? given.integer() + length : given.integer(), low, high);
  };
  const int64_t begin = bound(start, stride > 0 ? low : high);
  const int64_t end = bound(stop, stride > 0 ? high : low);
  if (object.is_string() && stride == 1) return Substring(object.text(), begin, end);
  const Value items = object.Items();
  List picked;
  for (int64_t i = begin; stride > 0 ? i < end : i > end; i += stride) picked.push_back(items.list()[i]);
  return object.is_string() ? Join({}, picked) : Value(std::move(picked), object.type());
}

}  // namespace turnout::jinja
