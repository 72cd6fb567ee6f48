// Parses a template into a tree.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/text/jinja/value.h"

namespace turnout::jinja {

struct Node {
  // Each comment lists the children.
  enum class Kind {
    // Expressions.
    kLiteral,
    kVariable,
    kList,         // items...
    kTuple,        // items...
    kDict,         // key, value, key, value...
    kAttribute,    // object
    kItem,         // object, key
    kSlice,        // object, start, stop, step
    kCall,         // function, arguments...
    kFilter,       // input, arguments...
    kTest,         // input, arguments...
    kKeyword,      // value; a named argument, or a macro's parameter with its default
    kNot,          // operand
    kAnd,          // left, right
    kOr,           // left, right
    kArithmetic,   // left, right
    kCompare,      // left, right
    kConditional,  // condition, value if true, value if false
    kCapture,      // body; its output as a string

    // Statements. An expression in their place is printed.
    kBlock,  // statements...
    kIf,     // condition, block, condition, block...
    kFor,    // target, items, condition, body, else block
    kSet,    // target, value
    kMacro,  // parameters..., body
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kLiteral;
  int line = 0;
  std::string name;  // Of a variable, attribute, filter, test, keyword or macro; or an operator.
  std::vector<Node> children;
  Value literal;
  int height = 0;
};

// Fails on a syntax error and on a tag, filter or test that is not supported.
Node Parse(std::string_view source);

}  // namespace turnout::jinja
