#include "model/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "model/text/jinja/strings.h"
#include "model/text/jinja/value.h"
#include "model/text/utf8.h"

namespace turnout::jinja {
namespace {

using enum Token::Kind;
constexpr size_t kNowhere = std::string_view::npos;

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> Run() && {
    while (!rest_.empty()) {
      ReadText();
      if (rest_.empty()) break;
      const std::string_view opener = Take(2);
      if (!Consume("-")) Consume("+");
      if (opener == "{#") {
        SkipComment();
      } else {
        Emit(kSymbol, opener);
        ReadTag(opener == "{{" ? "}}" : "%}");
      }
    }
    Emit(kEnd, "the end");
    return std::move(tokens_);
  }

 private:
  char Peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  std::string_view Take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }

  bool Consume(std::string_view text) { return rest_.starts_with(text) && !Take(text.size()).empty(); }
  void SkipSpace() { Take(rest_.size() - StripLeft(rest_).size()); }
  void Emit(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }
  [[noreturn]] void Reject(std::string_view problem) const { Fail("line ", line_, ": ", problem); }

  void ReadText() {
    const bool starts_line =
        rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    size_t end = rest_.find('{');
    while (end != kNowhere && !absl::StrContains("{%#", Peek(end + 1))) end = rest_.find('{', end + 1);
    std::string_view text = Take(end);
    if (Peek(2) == '-') {
      text = StripRight(text);
    } else if (!rest_.empty() && Peek(1) != '{' && Peek(2) != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && StripLeft(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) Emit(kText, text);
  }

  // Consumes a tag's end, if it is next, and the white space that it removes.
  bool ConsumeCloser(std::string_view closer) {
    const bool is_block = closer != "}}";
    const char sign = Peek() == '-' || (Peek() == '+' && is_block) ? Peek() : '\0';
    if (!rest_.substr(sign != '\0').starts_with(closer)) return false;
    Take(closer.size() + (sign != '\0'));
    if (sign == '-') SkipSpace();
    if (sign == '\0' && is_block) Consume("\n");
    return true;
  }

  void SkipComment() {
    while (!ConsumeCloser("#}")) {
      if (Take(1).empty()) Reject("a comment is not closed");
    }
  }

  void ReadTag(std::string_view closer) {
    open_braces_ = 0;
    for (SkipSpace(); open_braces_ > 0 || !ConsumeCloser(closer); SkipSpace()) {
      if (rest_.empty()) Reject("a tag is not closed");
      if (Peek() == '"' || Peek() == '\'') {
        ReadString();
      } else if (absl::ascii_isdigit(Peek())) {
        ReadNumber();
      } else if (absl::ascii_isalpha(Peek()) || Peek() == '_') {
        size_t length = 1;
        while (absl::ascii_isalnum(Peek(length)) || Peek(length) == '_') ++length;
        Emit(kName, Take(length));
      } else {
        ReadSymbol();
      }
    }
    Emit(kSymbol, closer);
  }

  void ReadSymbol() {
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (Consume(pair)) return Emit(kSymbol, pair);
    }
    if (!absl::StrContains("+-*/%~[](){}<>=.:|,", Peek())) Reject("a tag has an unexpected character");
    open_braces_ += (Peek() == '{') - (Peek() == '}');
    Emit(kSymbol, Take(1));
  }

  void ReadNumber() {
    size_t length = 0;
    const auto digits_after = [&](size_t skip) {
      if (!absl::ascii_isdigit(Peek(length + skip))) return;
      for (length += skip; absl::ascii_isdigit(Peek(length)) || Peek(length) == '_';) ++length;
    };
    digits_after(0);
    // In `rows.0.1`, the numbers are indices.
    if (tokens_.back().kind != kSymbol || tokens_.back().text != ".") {
      if (Peek(length) == '.') digits_after(1);
      if (absl::ascii_tolower(Peek(length)) == 'e')
        digits_after(absl::StrContains("+-", Peek(length + 1)) ? 2 : 1);
    }
    Emit(kNumber, absl::StrReplaceAll(Take(length), {{"_", ""}}));
  }

  void ReadString() {
    const std::string_view quote = Take(1);
    std::string text;
    while (!Consume(quote)) {
      if (rest_.empty()) Reject("a string is not closed");
      text += Consume("\\") ? ReadEscape() : Take(1);
    }
    Emit(kString, text);
  }

  // Python's escapes. An unknown one keeps its backslash.
  std::string ReadEscape() {
    if (Consume("\n")) return "";
    if (Consume("x")) return ReadCode(2, 16);
    if (Consume("u")) return ReadCode(4, 16);
    if (Consume("U")) return ReadCode(8, 16);
    if (Peek() >= '0' && Peek() <= '7') return ReadCode(3, 8);
    const size_t index = std::string_view("\\'\"abfnrtv").find(Peek());
    if (index == kNowhere) return "\\";
    Take(1);
    return {"\\'\"\a\b\f\n\r\t\v"[index]};
  }

  std::string ReadCode(size_t max_digits, int base) {
    uint32_t code = 0;
    const std::string_view digits = rest_.substr(0, max_digits);
    const size_t count = std::from_chars(digits.begin(), digits.end(), code, base).ptr - digits.begin();
    if ((base == 16 && count < max_digits) || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      Reject("a string has a bad escape");
    }
    Take(count);
    return CharToUtf8(code);
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  int open_braces_ = 0;  // Inside a mapping, }} does not end the tag.
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Tokenize(std::string_view source) {
  if (!IsValidUtf8(source)) Fail("it is not valid UTF-8");
  const std::string lines = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  return Lexer(absl::StripSuffix(lines, "\n")).Run();
}

}  // namespace turnout::jinja
