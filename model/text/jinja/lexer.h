// Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks on, as Transformers has them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace turnout::jinja {

struct Token {
  enum class Kind {
    kText,    // Outside any tag.
    kSymbol,  // An operator, a bracket, or one of {{ }} {% %}.
    kName,
    kString,  // With its escapes resolved.
    kNumber,
    kEnd,
  };

  Kind kind;
  std::string text;
  int line;
};

// The last token is kEnd.
std::vector<Token> Tokenize(std::string_view source);

}  // namespace turnout::jinja
