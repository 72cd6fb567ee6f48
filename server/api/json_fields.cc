#include "server/api/json_fields.h"

#include <algorithm>
#include <boost/json/src.hpp>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/cluster/inference.h"

namespace turnout {
namespace {

constexpr int kMaxJsonDepth = 100;

// Takes 5.0 as well as 5, since some clients have only one kind of number.
template <typename T>
std::optional<T> ToNumber(const Json& value) {
  boost::system::error_code error;
  const T number = value.to_number<T>(error);
  return error ? std::nullopt : std::optional(number);
}

}  // namespace

absl::StatusOr<Json> ParseJsonBody(std::string_view body) {
  boost::json::parse_options options;
  options.max_depth = kMaxJsonDepth;
  options.numbers = boost::json::number_precision::precise;
  boost::system::error_code error;
  Json document = boost::json::parse(absl::StripPrefix(body, "\xEF\xBB\xBF"), error, {}, options);
  if (error == boost::json::error::too_deep) {
    return absl::InvalidArgumentError(absl::StrCat("The body is nested more than ", kMaxJsonDepth, " deep"));
  }
  if (error)
    return absl::InvalidArgumentError(absl::StrCat("The body is not valid UTF-8 JSON: ", error.message()));
  if (!document.is_object()) return absl::InvalidArgumentError("The body must be a JSON object");
  return document;
}

std::string JsonText(const Json& value) { return boost::json::serialize(value); }

bool JsonField::is_set() const {
  if (!present()) return false;
  if (value_->is_bool()) return value_->get_bool();
  if (value_->is_string()) return !value_->get_string().empty();
  if (value_->is_array()) return !value_->get_array().empty();
  if (value_->is_object()) return !value_->get_object().empty();
  return ToNumber<double>(*value_) != 0;
}

JsonField JsonField::operator[](std::string_view key) const {
  const boost::json::object* object = Object();
  return {object == nullptr ? nullptr : object->if_contains(key),
          absl::StrCat(path_, path_.empty() ? "" : ".", key), error_};
}

JsonField JsonField::Item(const Json& item, size_t index) const {
  return {&item, absl::StrCat(path_, "[", index, "]"), error_};
}

std::optional<bool> JsonField::Bool() const {
  if (!Expect(present() && value_->is_bool(), "true or false")) return std::nullopt;
  return value_->get_bool();
}

std::optional<int32_t> JsonField::Int() const {
  const std::optional<int32_t> number = present() ? ToNumber<int32_t>(*value_) : std::nullopt;
  Expect(number.has_value(), "a 32-bit integer");
  return number;
}

std::optional<int64_t> JsonField::Int64() const {
  if (present() && value_->is_uint64()) return static_cast<int64_t>(value_->get_uint64());
  const std::optional<int64_t> number = present() ? ToNumber<int64_t>(*value_) : std::nullopt;
  Expect(number.has_value(), "a 64-bit integer");
  return number;
}

std::optional<float> JsonField::Float() const {
  if (!Expect(present() && value_->is_number(), "a number")) return std::nullopt;
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(*ToNumber<double>(*value_), -kLargest, kLargest));
}

std::optional<std::string_view> JsonField::String() const {
  if (!Expect(is_string(), "a string")) return std::nullopt;
  return value_->get_string();
}

std::vector<int32_t> JsonField::Ints() const {
  std::vector<int32_t> numbers;
  if (!Expect(is_array(), "a list of integers")) return numbers;
  for (const Json& item : value_->get_array()) {
    const std::optional<int32_t> number = ToNumber<int32_t>(item);
    if (!Expect(number.has_value(), "a list of 32-bit integers")) break;
    numbers.push_back(*number);
  }
  return numbers;
}

const boost::json::object* JsonField::Object() const {
  return Expect(present() && value_->is_object(), "an object") ? &value_->get_object() : nullptr;
}

void JsonField::Require() const {
  if (!present()) Fail("is required");
}

void JsonField::Fail(std::string_view problem) const {
  if (error_->ok()) *error_ = FieldError(path_, problem);
}

bool JsonField::Expect(bool matches, std::string_view kind) const {
  if (present() && !matches) Fail(absl::StrCat("must be ", kind));
  return matches;
}

}  // namespace turnout
