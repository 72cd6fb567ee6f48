#include "model/text/jinja/print.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "model/text/utf8.h"

namespace turnout::jinja {
namespace {

using enum Value::Type;

std::string FloatText(double value) {
  const double size = std::abs(value);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  char buffer[32];
  char* end = std::to_chars(buffer, std::end(buffer), value,
                            fixed ? std::chars_format::fixed : std::chars_format::scientific)
                  .ptr;
  const std::string text(buffer, end);
  return fixed && !absl::StrContains(text, '.') ? text + ".0" : text;
}

bool IsPrintable(char32_t c) {
  const utf8proc_category_t category = utf8proc_category(c);
  return c == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

// Writes Python's repr(), or JSON if there is a style. The two differ in little but spelling.
class Printer {
 public:
  explicit Printer(const JsonStyle* json) : json_(json) {}

  std::string Print(const Value& value) && {
    Write(value, 0);
    return std::move(out_);
  }

 private:
  void Write(const Value& value, int depth) {
    CheckTextSize(out_.size());
    if (value.is_string()) return WriteString(value.str());
    if (value.is_list()) return WriteList(value, depth);
    if (value.is(kDict)) return WriteDict(value.dict(), depth);
    out_ += Scalar(value);
  }

  std::string Scalar(const Value& value) const {
    switch (value.type()) {
      case kNone:
        return json_ ? "null" : "None";
      case kBool:
        return value.IsTrue() ? (json_ ? "true" : "True") : (json_ ? "false" : "False");
      case kInt:
        return std::to_string(value.integer());
      case kHugeInt:
        return value.str();
      case kFloat:
        return FloatText(value.number());
      default:
        if (json_) value.FailAs("a JSON value");
        return value.defined() ? "<object>" : "Undefined";
    }
  }

  void WriteString(std::string_view text) {
    const bool double_quotes = json_ || (absl::StrContains(text, '\'') && !absl::StrContains(text, '"'));
    const char32_t quote = double_quotes ? '"' : '\'';
    const std::string_view escaped = json_ ? "\n\r\t\b\f" : "\n\r\t";
    out_ += static_cast<char>(quote);
    for (size_t offset = 0; offset < text.size();) {
      const size_t begin = offset;
      const char32_t c = NextChar(text, offset);
      if (c == quote || c == '\\') {
        out_ += {'\\', text[begin]};
      } else if (const size_t index = escaped.find(text[begin]); index != std::string_view::npos) {
        out_ += {'\\', "nrtbf"[index]};
      } else if (json_ ? c >= ' ' && (c < 0x7F || !json_->ensure_ascii) : IsPrintable(c)) {
        out_ += text.substr(begin, offset - begin);
      } else {
        WriteEscape(c);
      }
    }
    out_ += static_cast<char>(quote);
  }

  void WriteEscape(uint32_t c) {
    if (c < 0x100 && !json_) {
      absl::StrAppendFormat(&out_, "\\x%02x", c);
    } else if (c < 0x10000) {
      absl::StrAppendFormat(&out_, "\\u%04x", c);
    } else if (json_) {
      WriteEscape(0xD800 + ((c - 0x10000) >> 10));
      WriteEscape(0xDC00 + (c & 0x3FF));
    } else {
      absl::StrAppendFormat(&out_, "\\U%08x", c);
    }
  }

  void WriteList(const Value& value, int depth) {
    const List& items = value.list();
    const bool tuple = value.is(kTuple) && !json_;
    out_ += tuple ? '(' : '[';
    for (size_t i = 0; i < items.size(); ++i) {
      StartItem(i, depth + 1);
      Write(items[i], depth + 1);
    }
    if (!items.empty()) BreakLine(depth);
    out_ += tuple ? (items.size() == 1 ? ",)" : ")") : "]";
  }

  void WriteDict(const Dict& dict, int depth) {
    List pairs = dict.Pairs();
    if (json_ && json_->sort_keys) std::stable_sort(pairs.begin(), pairs.end());
    out_ += '{';
    for (size_t i = 0; i < pairs.size(); ++i) {
      StartItem(i, depth + 1);
      const Value& key = pairs[i].list()[0];
      Write(json_ && !key.is_string() ? Value::String(Scalar(key)) : key, depth + 1);
      out_ += json_ ? json_->key_separator : ": ";
      Write(pairs[i].list()[1], depth + 1);
    }
    if (!pairs.empty()) BreakLine(depth);
    out_ += '}';
  }

  void StartItem(size_t index, int depth) {
    if (index > 0) out_ += json_ ? json_->item_separator : ", ";
    BreakLine(depth);
  }

  void BreakLine(int depth) {
    if (!json_ || !json_->indent) return;
    CheckTextSize(out_.size() + depth * json_->indent->size());
    out_ += '\n';
    for (int i = 0; i < depth; ++i) out_ += *json_->indent;
  }

  const JsonStyle* json_;
  std::string out_;
};

}  // namespace

Value ToString(const Value& value) {
  if (value.is_string()) return value;
  return Value::String(value.defined() ? Printer(nullptr).Print(value) : "",
                       value.is_list() || value.is(kDict));
}

Value ToJson(const Value& value, const JsonStyle& style) {
  return Value::String(Printer(&style).Print(value), /*marked=*/true);
}

}  // namespace turnout::jinja
