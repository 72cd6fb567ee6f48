// The values of a template, which behave as their Python counterparts do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "model/text/marked_text.h"

namespace turnout::jinja {

inline constexpr size_t kMaxTextBytes = size_t{64} << 20;
inline constexpr size_t kMaxItems = size_t{1} << 22;
inline constexpr int kMaxNesting = 128;

// Nearly every operation of a dynamic language can fail, so the interpreter unwinds with this exception.
// ChatTemplate turns it into a status, and it goes no further.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  throw Error(absl::StrCat(parts...));
}

void CheckTextSize(size_t bytes);

// Counts one level of recursion for as long as it lives.
class Recursion {
 public:
  Recursion(int& depth, int limit) : depth_(depth) {
    if (depth_ >= limit) Fail("it is nested too deeply");
    ++depth_;
  }
  Recursion(const Recursion&) = delete;
  ~Recursion() { --depth_; }

 private:
  int& depth_;
};

class Dict;
class Value;
struct Arguments;
using List = std::vector<Value>;
using Function = std::function<Value(const Arguments&)>;

// Immutable, apart from what a namespace points to, and cheap to copy.
class Value {
 public:
  enum class Type {
    kUndefined,
    kNone,
    kBool,
    kInt,
    kHugeInt,  // Past 64 bits. It can be printed, which is all that templates do with a schema's bounds.
    kFloat,
    kString,
    kList,
    kTuple,
    kGenerator,  // What filters such as `select` return: a list that is true even when empty.
    kDict,
    kNamespace,
    kFunction,
  };

  Value() = default;
  explicit Value(MarkedText text);
  explicit Value(List items, Type type = Type::kList);
  explicit Value(Dict entries);
  // `name` is for error messages, and must outlive the value.
  static Value Undefined(std::string_view name) { return {Type::kUndefined, name}; }
  static Value None() { return {Type::kNone, {}}; }
  static Value Bool(bool value) { return {Type::kBool, int64_t{value}}; }
  static Value Int(int64_t value) { return {Type::kInt, value}; }
  static Value HugeInt(std::string digits);
  static Value Float(double value) { return {Type::kFloat, value}; }
  static Value String(std::string text, bool marked = false) {
    return Value(MarkedText(std::move(text), marked));
  }
  // The interpreter owns the attributes, so a namespace that holds itself leaks nothing.
  static Value Namespace(Dict* attributes) { return {Type::kNamespace, attributes}; }
  // `captured` is the value that `function` keeps alive, if any.
  static Value Callable(Function function, const Value* captured = nullptr);

  Type type() const { return type_; }
  bool is(Type type) const { return type_ == type; }
  bool defined() const { return !is(Type::kUndefined); }
  bool present() const { return defined() && !is(Type::kNone); }
  bool is_integral() const { return is(Type::kBool) || is(Type::kInt); }
  bool is_number() const { return is_integral() || is(Type::kFloat); }
  bool is_string() const { return is(Type::kString); }
  bool is_list() const { return is(Type::kList) || is(Type::kTuple) || is(Type::kGenerator); }

  // Each of these fails on a value of another type.
  int64_t integer() const;
  double number() const;
  const MarkedText& text() const;
  const std::string& str() const { return text().str(); }
  const List& list() const;
  const Dict& dict() const;
  Dict& attributes() const;
  const Function& function() const;
  [[noreturn]] void FailAs(std::string_view expected) const;

  bool IsTrue() const;
  int64_t Length() const;
  // A list of what a `for` loop visits.
  Value Items() const;
  bool operator==(const Value& other) const;
  bool operator<(const Value& other) const;

 private:
  using Payload = std::variant<std::string_view, int64_t, double, std::shared_ptr<const MarkedText>,
                               std::shared_ptr<const List>, std::shared_ptr<const Dict>, Dict*,
                               std::shared_ptr<const Function>>;

  Value(Type type, Payload payload) : type_(type), payload_(std::move(payload)) {}
  template <typename T>
  const T& Get(std::string_view expected) const;
  // Bounds nesting, and with it the recursion of everything that walks or destroys a value.
  void Enclose(const Value& inner);

  Type type_ = Type::kUndefined;
  int nesting_ = 0;
  Payload payload_;
};

// Keeps its entries in the order of their first insertion.
class Dict {
 public:
  void Set(const Value& key, Value value);
  void Set(std::string_view key, Value value) { Set(Value::String(std::string(key)), std::move(value)); }
  const Value* Find(const Value& key) const;
  const Value* Find(std::string_view key) const;
  // Undefined if the key is missing.
  Value Get(std::string_view key) const;

  const std::vector<std::pair<Value, Value>>& entries() const { return entries_; }
  // The entries as (key, value) tuples.
  List Pairs() const;

 private:
  std::vector<std::pair<Value, Value>> entries_;
  absl::flat_hash_map<std::string, size_t> positions_;
};

struct Arguments {
  List positional;
  Dict named;

  // The argument at `position`, or else the one called `name`, or else `fallback`.
  Value Get(size_t position, std::string_view name, const Value& fallback = {}) const;
  // The same, without the first `count` positional arguments.
  Arguments Drop(size_t count) const;
};

// Looks a built-in function up in a table. Null if it is not there.
template <typename Pointer, size_t kSize>
Pointer FindByName(const std::pair<std::string_view, Pointer> (&table)[kSize], std::string_view name) {
  for (const auto& [key, function] : table) {
    if (key == name) return function;
  }
  return nullptr;
}

}  // namespace turnout::jinja
