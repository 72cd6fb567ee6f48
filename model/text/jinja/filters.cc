#include "model/text/jinja/filters.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "model/text/jinja/operators.h"
#include "model/text/jinja/print.h"
#include "model/text/jinja/strings.h"

namespace turnout::jinja {
namespace {

using enum Value::Type;

// A string literal as a template argument.
template <size_t kSize>
struct Name {
  constexpr Name(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
  char text[kSize]{};
};

template <Name kMethod>
Value CallStringMethod(const Value& input, const Arguments& arguments) {
  return FindStringMethod(kMethod.text)(ToString(input).text(), arguments);
}

// Follows a path such as "function.name". Without a path, the result is the item.
Value Follow(Value item, const Value& path) {
  if (!path.is_string()) return path.present() ? GetItem(item, path) : item;
  for (const std::string_view part : absl::StrSplit(path.str(), '.')) {
    int64_t index = 0;
    item =
        GetItem(item, absl::SimpleAtoi(part, &index) ? Value::Int(index) : Value::String(std::string(part)));
  }
  return item;
}

List FollowEach(const Value& input, const Value& path) {
  List items = input.Items().list();
  for (Value& item : items) item = Follow(item, path);
  return items;
}

// What sorting compares: strings ignore case unless asked not to.
Value SortKey(const Value& item, const Value& path, const Value& case_sensitive) {
  const Value key = Follow(item, path);
  return key.is_string() && !case_sensitive.IsTrue() ? CallStringMethod<"lower">(key, {}) : key;
}

List Sorted(const List& items, const Value& path, const Value& case_sensitive, bool reverse) {
  std::vector<std::pair<Value, Value>> keyed;
  for (const Value& item : items) keyed.emplace_back(SortKey(item, path, case_sensitive), item);
  std::ranges::stable_sort(
      keyed, [&](const auto& a, const auto& b) { return reverse ? b.first < a.first : a.first < b.first; });
  List sorted;
  for (auto& entry : keyed) sorted.push_back(std::move(entry.second));
  return sorted;
}

Value Sort(const Value& input, const Arguments& arguments) {
  return Value(Sorted(input.Items().list(), arguments.Get(2, "attribute"), arguments.Get(1, "case_sensitive"),
                      arguments.Get(0, "reverse").IsTrue()));
}

Value DictSort(const Value& input, const Arguments& arguments) {
  return Value(Sorted(input.dict().Pairs(), Value::Int(arguments.Get(1, "by") == Value::String("value")),
                      arguments.Get(0, "case_sensitive"), arguments.Get(2, "reverse").IsTrue()));
}

template <bool kLargest>
Value Extreme(const Value& input, const Arguments& arguments) {
  const List sorted = Sorted(input.Items().list(), arguments.Get(1, "attribute"),
                             arguments.Get(0, "case_sensitive"), kLargest);
  return sorted.empty() ? Value() : sorted.front();
}

Value Unique(const Value& input, const Arguments& arguments) {
  const Value items = input.Items();
  Dict seen;
  List kept;
  for (const Value& item : items.list()) {
    seen.Set(SortKey(item, arguments.Get(1, "attribute"), arguments.Get(0, "case_sensitive")), {});
    if (seen.entries().size() > kept.size()) kept.push_back(item);
  }
  return Value(std::move(kept), kGenerator);
}

template <bool kKeepIf, bool kByAttribute>
Value Select(const Value& input, const Arguments& arguments) {
  const Value path = kByAttribute ? arguments.Get(0, "") : Value();
  const Value test = arguments.Get(kByAttribute, "");
  const Arguments rest = arguments.Drop(kByAttribute + 1);
  const Value items = input.IsTrue() ? input.Items() : Value(List());
  List kept;
  for (const Value& item : items.list()) {
    const Value subject = Follow(item, path);
    if ((test.defined() ? GetTest(test.str())(subject, rest) : subject.IsTrue()) == kKeepIf)
      kept.push_back(item);
  }
  return Value(std::move(kept), kGenerator);
}

Value Map(const Value& input, const Arguments& arguments) {
  List items = input.IsTrue() ? FollowEach(input, arguments.named.Get("attribute")) : List();
  const Arguments rest = arguments.Drop(1);
  for (Value& item : items) {
    if (!arguments.positional.empty()) {
      item = GetFilter(arguments.positional[0].str())(item, rest);
    } else if (!item.defined()) {
      item = arguments.named.Get("default");
    }
  }
  return Value(std::move(items), kGenerator);
}

Value JoinFilter(const Value& input, const Arguments& arguments) {
  return Join(ToString(arguments.Get(0, "d")).text(), FollowEach(input, arguments.Get(1, "attribute")));
}

Value Sum(const Value& input, const Arguments& arguments) {
  Value sum = arguments.Get(1, "start", Value::Int(0));
  for (const Value& item : FollowEach(input, arguments.Get(0, "attribute"))) sum = Arithmetic("+", sum, item);
  return sum;
}

Value Reverse(const Value& input, const Arguments&) {
  if (input.is_string()) return Slice(input, {}, {}, Value::Int(-1));
  return Value(Slice(input.Items(), {}, {}, Value::Int(-1)).list(), kGenerator);
}

Value Default(const Value& input, const Arguments& arguments) {
  const bool keep = arguments.Get(1, "boolean").IsTrue() ? input.IsTrue() : input.defined();
  return keep ? input : arguments.Get(0, "default_value", Value::String(""));
}

std::optional<double> ToNumber(const Value& input) {
  double number = 0;
  if (input.is_number() || !input.defined()) return input.number();
  return input.is_string() && absl::SimpleAtod(input.str(), &number) ? std::optional(number) : std::nullopt;
}

Value ToFloat(const Value& input, const Arguments& arguments) {
  const std::optional<double> number = ToNumber(input);
  return number ? Value::Float(*number) : arguments.Get(0, "default", Value::Float(0));
}

Value ToInt(const Value& input, const Arguments& arguments) {
  int64_t exact = 0;
  if (input.is_integral()) return Value::Int(input.integer());
  if (input.is_string() && absl::SimpleAtoi(input.str(), &exact)) return Value::Int(exact);
  const std::optional<double> number = ToNumber(input);
  return number && std::abs(*number) < 0x1p63 ? Value::Int(static_cast<int64_t>(*number))
                                              : arguments.Get(0, "default", Value::Int(0));
}

Value Abs(const Value& input, const Arguments&) {
  return Arithmetic("*", input, Value::Int(input.number() < 0 ? -1 : 1));
}

// An indentation is a string, or a number of spaces.
Value Indentation(const Value& width) {
  return width.is_string() ? width : Arithmetic("*", Value::String(" "), width);
}

Value Indent(const Value& input, const Arguments& arguments) {
  const Value indentation = Indentation(arguments.Get(0, "width", Value::Int(4)));
  List lines = CallStringMethod<"splitlines">(Arithmetic("+", input, Value::String("\n")), {}).list();
  CheckTextSize(lines.size() * indentation.str().size());
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i == 0 ? arguments.Get(1, "first").IsTrue()
               : lines[i].IsTrue() || arguments.Get(2, "blank").IsTrue()) {
      lines[i] = Arithmetic("+", indentation, lines[i]);
    }
  }
  return Join(MarkedText("\n"), lines);
}

// Unlike the method of that name, the filter starts words only after white space, hyphens and opening
// brackets.
Value Title(const Value& input, const Arguments&) {
  List chars = ToString(input).Items().list();
  bool starts_word = true;
  for (Value& c : chars) {
    const bool ends_word = StripLeft(c.str()).empty() || c.str().find_first_of("-({[<") == 0;
    c = std::exchange(starts_word, ends_word) ? CallStringMethod<"upper">(c, {})
                                              : CallStringMethod<"lower">(c, {});
  }
  return Join({}, chars);
}

Value Escape(const Value& input, const Arguments&) {
  MarkedText text = ToString(input).text();
  for (const auto& [from, to] :
       {std::pair("&", "&amp;"), {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}) {
    text = text.Replace(from, MarkedText(to));
  }
  return Value(std::move(text));
}

Value ToJsonFilter(const Value& input, const Arguments& arguments) {
  JsonStyle style{.ensure_ascii = arguments.Get(0, "ensure_ascii").IsTrue(),
                  .sort_keys = arguments.Get(3, "sort_keys").IsTrue()};
  if (const Value indent = arguments.Get(1, "indent"); indent.present()) {
    style.indent = Indentation(indent).str();
    style.item_separator = ",";
  }
  if (const Value separators = arguments.Get(2, "separators"); separators.present()) {
    style.item_separator = GetItem(separators, Value::Int(0)).str();
    style.key_separator = GetItem(separators, Value::Int(1)).str();
  }
  return ToJson(input, style);
}

Value ReplaceFilter(const Value& input, const Arguments& arguments) {
  return CallStringMethod<"replace">(input, {{ToString(arguments.Get(0, "old")),
                                              ToString(arguments.Get(1, "new")), arguments.Get(2, "count")}});
}

template <int kIndex>
Value ItemAt(const Value& input, const Arguments&) {
  return GetItem(input.is_string() ? input : input.Items(), Value::Int(kIndex));
}

Value Length(const Value& input, const Arguments&) { return Value::Int(input.Length()); }
Value StringFilter(const Value& input, const Arguments&) { return ToString(input); }
Value ListFilter(const Value& input, const Arguments&) { return Value(input.Items().list()); }
Value Items(const Value& input, const Arguments&) {
  return Value(input.defined() ? input.dict().Pairs() : List(), kGenerator);
}
Value Format(const Value& input, const Arguments& arguments) {
  return FormatPercent(ToString(input).text(), arguments.positional);
}

constexpr std::pair<std::string_view, Filter> kFilters[] = {
    {"abs", Abs},
    {"capitalize", CallStringMethod<"capitalize">},
    {"count", Length},
    {"d", Default},
    {"default", Default},
    {"dictsort", DictSort},
    {"e", Escape},
    {"escape", Escape},
    {"first", ItemAt<0>},
    {"float", ToFloat},
    {"format", Format},
    {"indent", Indent},
    {"int", ToInt},
    {"items", Items},
    {"join", JoinFilter},
    {"last", ItemAt<-1>},
    {"length", Length},
    {"list", ListFilter},
    {"lower", CallStringMethod<"lower">},
    {"map", Map},
    {"max", Extreme<true>},
    {"min", Extreme<false>},
    {"reject", Select<false, false>},
    {"rejectattr", Select<false, true>},
    {"replace", ReplaceFilter},
    {"reverse", Reverse},
    {"safe", StringFilter},
    {"select", Select<true, false>},
    {"selectattr", Select<true, true>},
    {"sort", Sort},
    {"string", StringFilter},
    {"sum", Sum},
    {"title", Title},
    {"tojson", ToJsonFilter},
    {"trim", CallStringMethod<"strip">},
    {"unique", Unique},
    {"upper", CallStringMethod<"upper">},
};

template <Value::Type... kTypes>
bool IsOneOf(const Value& input, const Arguments&) {
  return (input.is(kTypes) || ...);
}

template <Name kOperator>
bool Compares(const Value& input, const Arguments& arguments) {
  return Compare(kOperator.text, input, arguments.Get(0, "other"));
}

template <bool kValue>
bool IsExactly(const Value& input, const Arguments&) {
  return input.is(kBool) && input.IsTrue() == kValue;
}

template <int kRemainder>
bool HasParity(const Value& input, const Arguments&) {
  return Arithmetic("%", input, Value::Int(2)) == Value::Int(kRemainder);
}

bool IsDefined(const Value& input, const Arguments&) { return input.defined(); }
bool IsDivisibleBy(const Value& input, const Arguments& arguments) {
  return !Arithmetic("%", input, arguments.Get(0, "num")).IsTrue();
}
bool IsSameAs(const Value& input, const Arguments& arguments) {
  const Value other = arguments.Get(0, "other");
  return input.type() == other.type() && input == other;
}

constexpr std::pair<std::string_view, Test> kTests[] = {
    {"!=", Compares<"!=">},
    {"<", Compares<"<">},
    {"<=", Compares<"<=">},
    {"==", Compares<"==">},
    {">", Compares<">">},
    {">=", Compares<">=">},
    {"boolean", IsOneOf<kBool>},
    {"callable", IsOneOf<kFunction, kUndefined>},
    {"defined", IsDefined},
    {"divisibleby", IsDivisibleBy},
    {"eq", Compares<"==">},
    {"equalto", Compares<"==">},
    {"even", HasParity<0>},
    {"false", IsExactly<false>},
    {"float", IsOneOf<kFloat>},
    {"ge", Compares<">=">},
    {"greaterthan", Compares<">">},
    {"gt", Compares<">">},
    {"in", Compares<"in">},
    {"integer", IsOneOf<kInt, kHugeInt>},
    {"iterable", IsOneOf<kUndefined, kString, kList, kTuple, kGenerator, kDict>},
    {"le", Compares<"<=">},
    {"lessthan", Compares<"<">},
    {"lt", Compares<"<">},
    {"mapping", IsOneOf<kDict>},
    {"ne", Compares<"!=">},
    {"none", IsOneOf<kNone>},
    {"number", IsOneOf<kBool, kInt, kHugeInt, kFloat>},
    {"odd", HasParity<1>},
    {"sameas", IsSameAs},
    {"sequence", IsOneOf<kUndefined, kString, kList, kTuple, kDict>},
    {"string", IsOneOf<kString>},
    {"true", IsExactly<true>},
    {"undefined", IsOneOf<kUndefined>},
};

}  // namespace

Filter GetFilter(std::string_view name) {
  const Filter filter = FindByName(kFilters, name);
  if (filter == nullptr) Fail("the filter '", name, "' is not supported");
  return filter;
}

Test GetTest(std::string_view name) {
  const Test test = FindByName(kTests, name);
  if (test == nullptr) Fail("the test '", name, "' is not supported");
  return test;
}

}  // namespace turnout::jinja
