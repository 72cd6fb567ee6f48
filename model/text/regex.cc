#include "model/text/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "model/text/utf8.h"

namespace turnout {
namespace {

std::string ErrorText(int code) {
  PCRE2_UCHAR text[256];
  pcre2_get_error_message(code, text, sizeof(text));
  return reinterpret_cast<const char*>(text);
}

}  // namespace

struct Regex::Program {
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code{nullptr, pcre2_code_free};
};

absl::StatusOr<Regex> Regex::Compile(std::string_view pattern, bool literal) {
  // PCRE2 would accept Oniguruma's class intersection, and read it as two ampersands.
  if (!literal && absl::StrContains(pattern, "&&[")) {
    return absl::UnimplementedError("class intersection (&&) in a pattern is not supported");
  }
  // PCRE2's \s also matches U+180E. The first pair skips over escaped backslashes.
  const std::string translated = literal ? std::string(pattern)
                                         : absl::StrReplaceAll(pattern, {{R"(\\)", R"(\\)"},
                                                                         {R"(\s)", R"(\p{White_Space})"},
                                                                         {R"(\S)", R"(\P{White_Space})"}});
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  auto program = std::make_shared<Program>();
  program->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                                    PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE),
                                    &error, &error_offset, nullptr));
  if (!program->code)
    return absl::InvalidArgumentError(absl::StrCat("pattern ", pattern, ": ", ErrorText(error)));
  // If this fails, as it does where memory may not be executable, PCRE2 interprets the pattern.
  pcre2_jit_compile(program->code.get(), PCRE2_JIT_COMPLETE);
  Regex regex;
  regex.program_ = std::move(program);
  return regex;
}

absl::Status Regex::ForEachMatch(std::string_view text,
                                 absl::FunctionRef<absl::Status(size_t, size_t)> visit) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match.get());
  for (size_t offset = 0; offset < text.size();) {
    // Checking the encoding on each call would make the loop quadratic.
    const int result = pcre2_match(program_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                   text.size(), offset, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0)
      return absl::InvalidArgumentError(absl::StrCat("cannot split the text: ", ErrorText(result)));
    RETURN_IF_ERROR(visit(range[0], range[1]));
    offset = range[1];
    if (range[0] == offset && offset < text.size()) NextChar(text, offset);
  }
  return absl::OkStatus();
}

}  // namespace turnout
