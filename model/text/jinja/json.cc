#include "model/text/jinja/json.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

namespace turnout::jinja {
namespace {

// Receives the events of nlohmann's SAX parser.
class Builder {
 public:
  Value result() const { return open_.front().front(); }

  bool null() { return Add(Value::None()); }
  bool boolean(bool value) { return Add(Value::Bool(value)); }
  bool number_integer(int64_t value) { return Add(Value::Int(value)); }
  bool number_unsigned(uint64_t value) {
    return Add(std::in_range<int64_t>(value) ? Value::Int(value) : Value::HugeInt(std::to_string(value)));
  }
  bool number_float(double value, const std::string& text) {
    return Add(text.find_first_of(".eE") == std::string::npos ? Value::HugeInt(text) : Value::Float(value));
  }
  bool string(std::string& text) { return Add(Value::String(std::move(text), /*marked=*/true)); }
  bool key(std::string& text) { return string(text); }
  bool binary(nlohmann::json::binary_t&) { return false; }
  bool start_array(size_t) {
    if (open_.size() > kMaxNesting) Fail("it is nested more than ", kMaxNesting, " deep");
    open_.emplace_back();
    return true;
  }
  bool start_object(size_t size) { return start_array(size); }
  bool end_array() { return Add(Value(Close())); }
  bool end_object() {
    const List items = Close();
    Dict dict;
    for (size_t i = 0; i < items.size(); i += 2) dict.Set(items[i], items[i + 1]);
    return Add(Value(std::move(dict)));
  }
  bool parse_error(size_t offset, const std::string&, const nlohmann::json::exception&) {
    Fail("it is not valid JSON at byte ", offset);
  }

 private:
  bool Add(Value value) {
    open_.back().push_back(std::move(value));
    return true;
  }
  List Close() {
    List items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  std::vector<List> open_{
      1};  // The items of each unfinished container. An object's keys and values alternate.
};

}  // namespace

absl::StatusOr<Value> ParseJson(std::string_view json) {
  try {
    Builder builder;
    nlohmann::json::sax_parse(json, &builder);
    return builder.result();
  } catch (const Error& error) {
    return absl::InvalidArgumentError(error.what());
  }
}

}  // namespace turnout::jinja
