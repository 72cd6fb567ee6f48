// Reads typed fields from a request's JSON, and names the first one that is wrong.
#pragma once

#include <boost/json/value.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace turnout {

// Boost.JSON, because it keeps the order of keys at hash-table speed and bounds the depth as it parses.
using Json = boost::json::value;

absl::StatusOr<Json> ParseJsonBody(std::string_view body);
std::string JsonText(const Json& value);

// A place in a JSON document, which may hold nothing; null counts as nothing. A value of the wrong type reads
// as nothing too, and sets the document's `error` if that is still OK. Messages never quote the value.
class JsonField {
 public:
  // The whole document. Both must outlive this and every field taken from it.
  JsonField(const Json& document, absl::Status& error) : value_(&document), error_(&error) {}

  bool present() const { return value_ != nullptr && !value_->is_null(); }
  bool is_string() const { return present() && value_->is_string(); }
  bool is_array() const { return present() && value_->is_array(); }
  // Present, and not false, zero or empty.
  bool is_set() const;
  const Json& json() const { return *value_; }

  JsonField operator[](std::string_view key) const;
  // Visits an array's items. Each may become an object far larger than its JSON, so their number is bounded.
  template <typename Visitor>
  void ForEach(Visitor visit) const {
    if (!Expect(is_array(), "a list")) return;
    const boost::json::array& items = value_->get_array();
    if (items.size() > 100'000) Fail("may hold up to 100000 items");
    for (size_t i = 0; i < items.size() && error_->ok(); ++i) visit(Item(items[i], i));
  }

  std::optional<bool> Bool() const;
  std::optional<int32_t> Int() const;
  // Takes unsigned values too, as their bit pattern.
  std::optional<int64_t> Int64() const;
  std::optional<float> Float() const;
  std::optional<std::string_view> String() const;
  std::vector<int32_t> Ints() const;
  const boost::json::object* Object() const;

  void Require() const;
  void Fail(std::string_view problem) const;

 private:
  JsonField(const Json* value, std::string path, absl::Status* error)
      : value_(value), path_(std::move(path)), error_(error) {}

  JsonField Item(const Json& item, size_t index) const;
  // Whether there is a value and it `matches`.
  bool Expect(bool matches, std::string_view kind) const;

  const Json* value_;
  std::string path_;  // Such as "messages[2].content".
  absl::Status* error_;
};

}  // namespace turnout
