#include "model/text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "model/text/jinja/print.h"
#include "model/text/utf8.h"

namespace turnout::jinja {
namespace {

constexpr size_t kNowhere = std::string::npos;
using CharTest = absl::FunctionRef<bool(char32_t)>;

bool IsSpace(char32_t c) { return IsWhiteSpace(c) || (c >= 0x1C && c <= 0x1F); }
bool IsNotSpace(char32_t c) { return !IsSpace(c); }
bool IsDigit(char32_t c) { return utf8proc_category(c) == UTF8PROC_CATEGORY_ND; }
bool IsLetter(char32_t c) {
  return utf8proc_category(c) >= UTF8PROC_CATEGORY_LU && utf8proc_category(c) <= UTF8PROC_CATEGORY_LO;
}
bool IsLetterOrDigit(char32_t c) { return IsLetter(c) || IsDigit(c); }
bool IsWithinLine(char32_t c) {
  return std::u32string_view(U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029").find(c) == kNowhere;
}

size_t SkipForward(std::string_view text, size_t offset, CharTest skip) {
  for (size_t next = offset; next < text.size() && skip(NextChar(text, next));) offset = next;
  return offset;
}

size_t SkipBackward(std::string_view text, size_t offset, CharTest skip) {
  for (size_t next = offset; next > 0 && skip(PreviousChar(text, next));) offset = next;
  return offset;
}

// Python reads a negative count as no limit.
size_t Limit(const Value& count) {
  return count.present() && count.integer() >= 0 ? count.integer() : kNowhere;
}

const std::string& NonEmpty(const Value& pattern) {
  if (pattern.str().empty()) Fail("the string to look for is empty");
  return pattern.str();
}

template <bool kLeft, bool kRight>
Value Strip(const MarkedText& self, const Arguments& arguments) {
  const Value chars = arguments.Get(0, "chars");
  const auto strips = [&](char32_t c) {
    return chars.present() ? chars.str().find(CharToUtf8(c)) != kNowhere : IsSpace(c);
  };
  return Value(self.Slice(kLeft ? SkipForward(self.str(), 0, strips) : 0,
                          kRight ? SkipBackward(self.str(), self.size(), strips) : self.size()));
}

Value Split(const MarkedText& self, const Arguments& arguments) {
  const std::string& text = self.str();
  const Value separator = arguments.Get(0, "sep");
  const size_t limit = std::min(Limit(arguments.Get(1, "maxsplit")), kMaxItems);
  List parts;
  size_t begin = 0;
  if (separator.present()) {
    for (size_t end; parts.size() < limit && (end = text.find(NonEmpty(separator), begin)) != kNowhere;) {
      parts.emplace_back(self.Slice(std::exchange(begin, end + separator.str().size()), end));
    }
  } else {
    while ((begin = SkipForward(text, begin, IsSpace)) < text.size() && parts.size() < limit) {
      const size_t end = SkipForward(text, begin, IsNotSpace);
      parts.emplace_back(self.Slice(std::exchange(begin, end), end));
    }
  }
  if (separator.present() || begin < text.size()) parts.emplace_back(self.Slice(begin, text.size()));
  return Value(std::move(parts));
}

Value SplitFromRight(const MarkedText& self, const Arguments& arguments) {
  const auto reversed = [](const Value& text) {
    List chars = text.Items().list();
    std::ranges::reverse(chars);
    return Join({}, chars);
  };
  const Value separator = arguments.Get(0, "sep");
  const Arguments mirrored{
      {separator.present() ? reversed(separator) : separator, arguments.Get(1, "maxsplit")}};
  List parts = Split(reversed(Value(self)).text(), mirrored).list();
  std::ranges::reverse(parts);
  std::ranges::transform(parts, parts.begin(), reversed);
  return Value(std::move(parts));
}

Value SplitLines(const MarkedText& self, const Arguments& arguments) {
  const bool keep_ends = arguments.Get(0, "keepends").IsTrue();
  List lines;
  for (size_t offset = 0; offset < self.size() && lines.size() <= kMaxItems;) {
    const size_t begin = offset;
    const size_t end = offset = SkipForward(self.str(), begin, IsWithinLine);
    if (offset < self.size() && NextChar(self.str(), offset) == '\r' && self.str()[offset] == '\n') ++offset;
    lines.emplace_back(self.Slice(begin, keep_ends ? offset : end));
  }
  return Value(std::move(lines));
}

template <bool kStart>
Value HasAffix(const MarkedText& self, const Arguments& arguments) {
  if (arguments.positional.size() != 1) Fail("startswith and endswith are supported with one argument");
  const Value& affix = arguments.positional[0];
  return Value::Bool(std::ranges::any_of(affix.is_list() ? affix.list() : List{affix}, [&](const Value& one) {
    return kStart ? self.str().starts_with(one.str()) : self.str().ends_with(one.str());
  }));
}

template <bool kStart>
Value RemoveAffix(const MarkedText& self, const Arguments& arguments) {
  const size_t size = HasAffix<kStart>(self, arguments).IsTrue() ? arguments.positional[0].str().size() : 0;
  return Value(kStart ? self.Slice(size, self.size()) : self.Slice(0, self.size() - size));
}

template <bool kFirst>
Value Find(const MarkedText& self, const Arguments& arguments) {
  if (arguments.positional.size() != 1) Fail("find and rfind are supported with one argument");
  const std::string_view text = self.str();
  const size_t at =
      kFirst ? text.find(arguments.positional[0].str()) : text.rfind(arguments.positional[0].str());
  return Value::Int(at == kNowhere ? -1 : static_cast<int64_t>(CountChars(text.substr(0, at))));
}

Value Count(const MarkedText& self, const Arguments& arguments) {
  const std::string pattern = NonEmpty(arguments.Get(0, "sub"));
  int64_t count = 0;
  for (size_t at = 0; (at = self.str().find(pattern, at)) != kNowhere; at += pattern.size()) ++count;
  return Value::Int(count);
}

Value Replace(const MarkedText& self, const Arguments& arguments) {
  const Value from = arguments.Get(0, "old");
  const Value to = arguments.Get(1, "new");
  const size_t count = std::min<size_t>(Limit(arguments.Get(2, "count")), Count(self, {{from}}).integer());
  CheckTextSize(count * to.str().size());
  return Value(self.Replace(from.str(), to.text(), count));
}

enum class Case { kLower, kUpper, kCapitalized, kTitle };

template <Case kCase>
Value ChangeCase(const MarkedText& self, const Arguments&) {
  MarkedText result;
  bool in_word = false;
  for (size_t offset = 0; offset < self.size();) {
    const size_t begin = offset;
    const char32_t c = NextChar(self.str(), offset);
    const bool raise = kCase == Case::kUpper || (kCase == Case::kTitle && !in_word) ||
                       (kCase == Case::kCapitalized && begin == 0);
    std::string changed = CharToUtf8(raise ? utf8proc_toupper(c) : utf8proc_tolower(c));
    if (raise && c == U'ß') changed = kCase == Case::kUpper ? "SS" : "Ss";
    result.Append(changed, self.IsMarked(begin));
    in_word = utf8proc_isupper(c) || utf8proc_islower(c) || c == U'ß';
  }
  return Value(std::move(result));
}

template <bool (*kTest)(char32_t)>
Value AllAre(const MarkedText& self, const Arguments&) {
  return Value::Bool(!self.empty() && SkipForward(self.str(), 0, kTest) == self.size());
}

Value JoinItems(const MarkedText& self, const Arguments& arguments) {
  return Join(self, arguments.Get(0, "iterable").Items().list());
}

// Supports {}, {0} and {name}, without conversions or format specifications.
Value Format(const MarkedText& self, const Arguments& arguments) {
  const std::string& text = self.str();
  List parts;
  size_t done = 0;
  size_t next_position = 0;
  for (size_t at; (at = text.find_first_of("{}", done)) != kNowhere;) {
    const bool doubled = text[at + 1] == text[at];
    parts.emplace_back(self.Slice(done, at + doubled));
    const size_t close = doubled ? at + 1 : text.find('}', at + 1);
    if (close == kNowhere) Fail("a format string has an unmatched brace");
    done = close + 1;
    if (doubled) continue;
    const std::string field = text.substr(at + 1, close - at - 1);
    size_t position = next_position;
    if (field.empty()) {
      ++next_position;
    } else if (!absl::SimpleAtoi(field, &position)) {
      position = kNowhere;
    }
    parts.push_back(arguments.Get(position, field));
    if (!parts.back().defined())
      Fail("a format field has no argument, or a specification that is not supported");
  }
  parts.emplace_back(self.Slice(done, text.size()));
  return Join({}, parts);
}

constexpr std::pair<std::string_view, StringMethod> kMethods[] = {
    {"capitalize", ChangeCase<Case::kCapitalized>},
    {"count", Count},
    {"endswith", HasAffix<false>},
    {"find", Find<true>},
    {"format", Format},
    {"isalnum", AllAre<IsLetterOrDigit>},
    {"isalpha", AllAre<IsLetter>},
    {"isdigit", AllAre<IsDigit>},
    {"isspace", AllAre<IsSpace>},
    {"join", JoinItems},
    {"lower", ChangeCase<Case::kLower>},
    {"lstrip", Strip<true, false>},
    {"removeprefix", RemoveAffix<true>},
    {"removesuffix", RemoveAffix<false>},
    {"replace", Replace},
    {"rfind", Find<false>},
    {"rsplit", SplitFromRight},
    {"rstrip", Strip<false, true>},
    {"split", Split},
    {"splitlines", SplitLines},
    {"startswith", HasAffix<true>},
    {"strip", Strip<true, true>},
    {"title", ChangeCase<Case::kTitle>},
    {"upper", ChangeCase<Case::kUpper>},
};

}  // namespace

StringMethod FindStringMethod(std::string_view name) { return FindByName(kMethods, name); }

std::string_view StripLeft(std::string_view text) { return text.substr(SkipForward(text, 0, IsSpace)); }

std::string_view StripRight(std::string_view text) {
  return text.substr(0, SkipBackward(text, text.size(), IsSpace));
}

Value Join(const MarkedText& separator, const List& items) {
  MarkedText result;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) result.Append(separator);
    result.Append(ToString(items[i]).text());
    CheckTextSize(result.size());
  }
  return Value(std::move(result));
}

Value FormatPercent(const MarkedText& format, const List& values) {
  List parts;
  size_t done = 0;
  auto value = values.begin();
  for (size_t at; (at = format.str().find('%', done)) != kNowhere; done = at + 2) {
    const char conversion = format.str()[at + 1];
    parts.emplace_back(format.Slice(done, at + (conversion == '%')));
    if (conversion == '%') continue;
    if (conversion != 's' && conversion != 'd') Fail("of the % formats, only %s and %d are supported");
    if (value == values.end()) Fail("a % format has too few arguments");
    parts.push_back(conversion == 'd' ? Value::Int(value->integer()) : *value);
    ++value;
  }
  if (value != values.end()) Fail("a % format has too many arguments");
  parts.emplace_back(format.Slice(done, format.size()));
  return Join({}, parts);
}

}  // namespace turnout::jinja
