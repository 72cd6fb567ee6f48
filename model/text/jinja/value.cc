#include "model/text/jinja/value.h"

#include <algorithm>

#include "model/text/utf8.h"

namespace turnout::jinja {
namespace {

using enum Value::Type;

std::string_view TypeName(Value::Type type) {
  constexpr std::string_view kNames[] = {
      "undefined", "none",    "a boolean",   "an integer", "a huge integer", "a float",   "a string",
      "a list",    "a tuple", "a generator", "a mapping",  "a namespace",    "a function"};
  return kNames[static_cast<int>(type)];
}

// Keys other than strings start with a byte that UTF-8 never has.
std::string HashKey(const Value& key) {
  if (key.is_string()) return key.str();
  if (key.is_integral()) return absl::StrCat("\xFF", key.integer());
  if (key.is(kFloat)) return absl::StrCat("\xFF", key.number());
  if (!key.present()) return absl::StrCat("\xFF", TypeName(key.type()));
  key.FailAs("a string or a number as a key");
}

}  // namespace

void CheckTextSize(size_t bytes) {
  if (bytes > kMaxTextBytes) Fail("a text is longer than ", kMaxTextBytes >> 20, " MiB");
}

Value::Value(MarkedText text) : type_(kString) {
  CheckTextSize(text.size());
  payload_ = std::make_shared<const MarkedText>(std::move(text));
}

Value::Value(List items, Type type) : type_(type) {
  if (items.size() > kMaxItems) Fail("a list has more than ", kMaxItems, " items");
  for (const Value& item : items) Enclose(item);
  payload_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Dict entries) : type_(kDict) {
  for (const auto& entry : entries.entries()) Enclose(entry.second);
  payload_ = std::make_shared<const Dict>(std::move(entries));
}

Value Value::HugeInt(std::string digits) {
  return {kHugeInt, std::make_shared<const MarkedText>(std::move(digits))};
}

Value Value::Callable(Function function, const Value* captured) {
  Value value(kFunction, std::make_shared<const Function>(std::move(function)));
  if (captured != nullptr) value.Enclose(*captured);
  return value;
}

void Value::Enclose(const Value& inner) {
  nesting_ = std::max(nesting_, inner.nesting_ + 1);
  if (nesting_ > kMaxNesting) Fail("a value is nested more than ", kMaxNesting, " deep");
}

template <typename T>
const T& Value::Get(std::string_view expected) const {
  const T* payload = std::get_if<T>(&payload_);
  if (payload == nullptr) FailAs(expected);
  return *payload;
}

void Value::FailAs(std::string_view expected) const {
  if (!defined() && !std::get<std::string_view>(payload_).empty()) {
    Fail("'", std::get<std::string_view>(payload_), "' is undefined");
  }
  Fail("expected ", expected, " but got ", TypeName(type_));
}

int64_t Value::integer() const { return Get<int64_t>("an integer"); }
double Value::number() const {
  return is_integral() ? static_cast<double>(integer()) : Get<double>("a number");
}
const MarkedText& Value::text() const { return *Get<std::shared_ptr<const MarkedText>>("a string"); }
const List& Value::list() const { return *Get<std::shared_ptr<const List>>("a list"); }
const Dict& Value::dict() const { return *Get<std::shared_ptr<const Dict>>("a mapping"); }
Dict& Value::attributes() const { return *Get<Dict*>("a namespace"); }
const Function& Value::function() const { return *Get<std::shared_ptr<const Function>>("a function"); }

bool Value::IsTrue() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !text().empty();
  if (is(kList) || is(kTuple) || is(kDict)) return Length() > 0;
  return present();
}

int64_t Value::Length() const {
  if (is_string()) return static_cast<int64_t>(CountChars(str()));
  if (is(kDict)) return std::ssize(dict().entries());
  return defined() ? std::ssize(list()) : 0;
}

Value Value::Items() const {
  if (is_list()) return *this;
  List items;
  if (is_string()) {
    for (size_t offset = 0; offset < str().size() && items.size() <= kMaxItems;) {
      const size_t begin = offset;
      NextChar(str(), offset);
      items.emplace_back(text().Slice(begin, offset));
    }
  } else if (is(kDict)) {
    for (const auto& entry : dict().entries()) items.push_back(entry.first);
  } else if (defined()) {
    FailAs("something to loop over");
  }
  return Value(std::move(items));
}

bool Value::operator==(const Value& other) const {
  if (is_integral() && other.is_integral()) return integer() == other.integer();
  if (is_number() && other.is_number()) return number() == other.number();
  if (type_ != other.type_) return false;
  if (!present() || payload_ == other.payload_) return true;
  if (is_string() || is(kHugeInt)) return str() == other.str();
  if (is_list()) return list() == other.list();
  return is(kDict) && Length() == other.Length() &&
         std::ranges::all_of(dict().entries(), [&](const auto& entry) {
           const Value* match = other.dict().Find(entry.first);
           return match != nullptr && *match == entry.second;
         });
}

bool Value::operator<(const Value& other) const {
  if (is_string()) return str() < other.str();
  if (is_list()) {
    const auto [mine, theirs] = std::ranges::mismatch(list(), other.list());
    return theirs != other.list().end() && (mine == list().end() || *mine < *theirs);
  }
  return is_integral() && other.is_integral() ? integer() < other.integer() : number() < other.number();
}

void Dict::Set(const Value& key, Value value) {
  const auto [position, added] = positions_.try_emplace(HashKey(key), entries_.size());
  if (added) entries_.emplace_back(key, Value());
  entries_[position->second].second = std::move(value);
}

const Value* Dict::Find(const Value& key) const {
  return key.is_string() ? Find(key.str()) : Find(HashKey(key));
}

const Value* Dict::Find(std::string_view key) const {
  const auto position = positions_.find(key);
  return position == positions_.end() ? nullptr : &entries_[position->second].second;
}

Value Dict::Get(std::string_view key) const {
  const Value* value = Find(key);
  return value == nullptr ? Value() : *value;
}

List Dict::Pairs() const {
  List pairs;
  for (const auto& [key, value] : entries_) pairs.emplace_back(List{key, value}, kTuple);
  return pairs;
}

Value Arguments::Get(size_t position, std::string_view name, const Value& fallback) const {
  if (position < positional.size()) return positional[position];
  const Value* value = named.Find(name);
  return value == nullptr ? fallback : *value;
}

Arguments Arguments::Drop(size_t count) const {
  return {List(positional.begin() + std::min(count, positional.size()), positional.end()), named};
}

}  // namespace turnout::jinja
