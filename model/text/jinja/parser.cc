#include "model/text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "absl/strings/numbers.h"
#include "model/text/jinja/filters.h"
#include "model/text/jinja/lexer.h"

namespace turnout::jinja {
namespace {

using enum Node::Kind;
using Words = std::initializer_list<std::string_view>;

// Bounds the parser's recursion and the tree's height.
constexpr int kMaxDepth = 256;

// Recursive descent, with Jinja's order of precedence.
class Parser {
 public:
  explicit Parser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  int line() const { return Peek().line; }

  // Reads statements up to a tag that starts with one of `enders`, and stops before that word.
  Node Block(Words enders) {
    const Recursion recursion(depth_, kMaxDepth);
    Node block = Make(kBlock);
    while (Peek().kind != Token::Kind::kEnd) {
      if (Peek().kind == Token::Kind::kText) {
        Add(block, Literal(Value::String(Next().text)));
      } else if (Accept("{{")) {
        Add(block, Tuple(&Parser::Expression));
        Expect("}}");
      } else {
        Expect("{%");
        if (AtAny(enders)) return block;
        Add(block, Statement());
        Expect("%}");
      }
    }
    if (enders.size() > 0) Fail("'", *enders.begin(), "' is missing");
    return block;
  }

 private:
  using Rule = Node (Parser::*)();

  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  const Token& Next() { return tokens_[std::min(position_++, tokens_.size() - 1)]; }
  bool At(std::string_view word, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return (token.kind == Token::Kind::kSymbol || token.kind == Token::Kind::kName) && token.text == word;
  }
  bool AtAny(Words words) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return At(word); });
  }
  bool Accept(std::string_view word) {
    const bool found = At(word);
    position_ += found;
    return found;
  }
  void Expect(std::string_view word) {
    if (!Accept(word)) Fail("expected '", word, "' but found '", Peek().text, "'");
  }
  std::string Name() {
    if (Peek().kind != Token::Kind::kName) Fail("expected a name but found '", Peek().text, "'");
    return Next().text;
  }

  static void Add(Node& parent, Node child) {
    parent.height = std::max(parent.height, child.height + 1);
    if (parent.height > kMaxDepth) Fail("it is nested too deeply");
    parent.children.push_back(std::move(child));
  }

  template <typename... Children>
  Node Make(Node::Kind kind, std::string name = "", Children... children) const {
    Node node{.kind = kind, .line = line(), .name = std::move(name)};
    (Add(node, std::move(children)), ...);
    return node;
  }

  Node Literal(Value value) const { return {.line = line(), .literal = std::move(value)}; }

  // Calls `item` for each entry of a comma-separated list, and consumes `closer`.
  template <typename Item>
  void Separated(std::string_view closer, Item item) {
    while (!At(closer)) {
      item();
      if (!Accept(",")) break;
    }
    Expect(closer);
  }

  // Each statement stops before its last %}.
  Node Statement() {
    const std::string tag = Name();
    if (tag == "if") return If();
    if (tag == "for") return For();
    if (tag == "set") return Set();
    if (tag == "macro") return Macro();
    if (tag == "filter") return FilterBlock();
    // The tag marks what a model is trained on, which changes no text.
    if (tag == "generation") return Capture("endgeneration");
    if (tag != "break" && tag != "continue") Fail("the tag '", tag, "' is misplaced or not supported");
    if (!in_loop_) Fail("'", tag, "' is outside a loop");
    return Make(tag == "break" ? kBreak : kContinue);
  }

  Node Body(Words enders) {
    Accept(":");
    Expect("%}");
    return Block(enders);
  }

  Node Capture(std::string_view ender) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Node capture = Make(kCapture, "", Body({ender}));
    in_loop_ = was_in_loop;
    Expect(ender);
    return capture;
  }

  Node If() {
    Node node = Make(kIf);
    do {
      Add(node, Tuple(&Parser::Expression));
      Add(node, Body({"endif", "elif", "else"}));
    } while (Accept("elif"));
    if (Accept("else")) {
      Add(node, Literal(Value::Bool(true)));
      Add(node, Body({"endif"}));
    }
    Expect("endif");
    return node;
  }

  Node For() {
    Node node = Make(kFor);
    Add(node, Tuple(&Parser::Target));
    Expect("in");
    Add(node, Tuple(&Parser::Or));
    Add(node, Accept("if") ? Expression() : Literal(Value::Bool(true)));
    if (At("recursive")) Fail("recursive loops are not supported");
    const bool was_in_loop = std::exchange(in_loop_, true);
    Add(node, Body({"endfor", "else"}));
    in_loop_ = was_in_loop;
    Add(node, Accept("else") ? Body({"endfor"}) : Make(kBlock));
    Expect("endfor");
    return node;
  }

  Node Set() {
    Node node = Make(kSet);
    Add(node, Tuple(&Parser::Target));
    Add(node, Accept("=") ? Tuple(&Parser::Expression) : Capture("endset"));
    return node;
  }

  Node FilterBlock() {
    Node filter = FilterOf({});
    filter.children[0] = Capture("endfilter");
    return filter;
  }

  Node Target() {
    const Recursion recursion(depth_, kMaxDepth);
    if (Accept("(")) {
      Node targets = Tuple(&Parser::Target);
      Expect(")");
      return targets;
    }
    Node variable = Make(kVariable, Name());
    return Accept(".") ? Make(kAttribute, Name(), std::move(variable)) : variable;
  }

  Node Macro() {
    Node node = Make(kMacro, Name());
    Expect("(");
    Separated(")", [&] {
      std::string name = Name();
      Add(node, Make(kKeyword, std::move(name), Accept("=") ? Expression() : Literal({})));
    });
    Add(node, Capture("endmacro"));
    return node;
  }

  // One item, or a tuple if there is a comma.
  Node Tuple(Rule item) {
    Node first = (this->*item)();
    if (!At(",")) return first;
    Node tuple = Make(kTuple, "", std::move(first));
    while (Accept(",") && !AtAny({")", "}}", "%}"})) Add(tuple, (this->*item)());
    return tuple;
  }

  Node Expression() {
    const Recursion recursion(depth_, kMaxDepth);
    Node node = Or();
    while (Accept("if")) {
      Node condition = Or();
      node = Make(kConditional, "", std::move(condition), std::move(node),
                  Accept("else") ? Expression() : Literal({}));
    }
    return node;
  }

  Node LeftToRight(Node::Kind kind, Words operators, Rule operand) {
    Node node = (this->*operand)();
    while (AtAny(operators)) {
      node = Make(kind, Next().text, std::move(node));
      Add(node, (this->*operand)());
    }
    return node;
  }

  Node Or() { return LeftToRight(kOr, {"or"}, &Parser::And); }
  Node And() { return LeftToRight(kAnd, {"and"}, &Parser::Not); }
  Node Not() {
    const Recursion recursion(depth_, kMaxDepth);
    return Accept("not") ? Make(kNot, "", Not()) : Comparison();
  }

  // `a < b < c` means `a < b and b < c`.
  Node Comparison() {
    Node node = Sum();
    for (bool first = true; AtAny({"==", "!=", "<", "<=", ">", ">=", "in"}) || (At("not") && At("in", 1));
         first = false) {
      std::string op = Accept("not") ? "not " : "";
      op += Next().text;
      if (first) {
        node = Make(kCompare, op, std::move(node), Sum());
      } else {
        const Node& last = node.kind == kCompare ? node : node.children.back();
        Node next = Make(kCompare, op, last.children.back(), Sum());
        node = Make(kAnd, "", std::move(node), std::move(next));
      }
    }
    return node;
  }

  Node Sum() { return LeftToRight(kArithmetic, {"+", "-"}, &Parser::Concatenation); }
  Node Concatenation() { return LeftToRight(kArithmetic, {"~"}, &Parser::Product); }
  Node Product() { return LeftToRight(kArithmetic, {"*", "/", "//", "%"}, &Parser::Power); }
  Node Power() { return LeftToRight(kArithmetic, {"**"}, &Parser::Filtered); }

  Node Filtered() {
    Node node = Signed();
    while (AtAny({"|", "is"})) {
      node = Next().text == "is" ? TestOf(std::move(node)) : FilterOf(std::move(node));
    }
    return node;
  }

  Node FilterOf(Node input) {
    Node filter = Make(kFilter, Name(), std::move(input));
    GetFilter(filter.name);
    if (Accept("(")) CallArguments(filter);
    return filter;
  }

  Node TestOf(Node input) {
    const bool negated = Accept("not");
    Node test = Make(kTest, Name(), std::move(input));
    GetTest(test.name);
    if (Accept("(")) {
      CallArguments(test);
    } else if (Peek().kind == Token::Kind::kSymbol ? AtAny({"[", "{"}) : !AtAny({"else", "or", "and"})) {
      Add(test, Postfix());
    }
    return negated ? Make(kNot, "", std::move(test)) : test;
  }

  Node Signed() {
    const Recursion recursion(depth_, kMaxDepth);
    if (!AtAny({"-", "+"})) return Postfix();
    Node node = Make(kArithmetic, Next().text, Literal(Value::Int(0)));
    Add(node, Signed());
    return node;
  }

  Node Postfix() {
    for (Node node = Primary();;) {
      if (Accept(".")) {
        node = Peek().kind == Token::Kind::kNumber ? Make(kItem, "", std::move(node), Primary())
                                                   : Make(kAttribute, Name(), std::move(node));
      } else if (Accept("[")) {
        node = Subscript(std::move(node));
      } else if (Accept("(")) {
        node = Make(kCall, "", std::move(node));
        CallArguments(node);
      } else {
        return node;
      }
    }
  }

  Node Subscript(Node object) {
    const auto bound = [&] { return AtAny({":", "]"}) ? Literal({}) : Expression(); };
    Node node = Make(kItem, "", std::move(object), bound());
    if (Accept(":")) {
      node.kind = kSlice;
      Add(node, bound());
      Add(node, Accept(":") ? bound() : Literal({}));
    }
    Expect("]");
    return node;
  }

  void CallArguments(Node& call) {
    Separated(")", [&] {
      if (!At("=", 1)) return Add(call, Expression());
      std::string name = Name();
      Expect("=");
      Add(call, Make(kKeyword, std::move(name), Expression()));
    });
  }

  Node Primary() {
    if (Peek().kind == Token::Kind::kString) {
      std::string text;
      while (Peek().kind == Token::Kind::kString) text += Next().text;
      return Literal(Value::String(std::move(text)));
    }
    if (Peek().kind == Token::Kind::kNumber) return Literal(Number(Next().text));
    if (Accept("true") || Accept("True")) return Literal(Value::Bool(true));
    if (Accept("false") || Accept("False")) return Literal(Value::Bool(false));
    if (Accept("none") || Accept("None")) return Literal(Value::None());
    Node node;
    if (Accept("(")) {
      node = At(")") ? Make(kTuple) : Tuple(&Parser::Expression);
      Expect(")");
    } else if (Accept("[")) {
      node = Make(kList);
      Separated("]", [&] { Add(node, Expression()); });
    } else if (Accept("{")) {
      node = Make(kDict);
      Separated("}", [&] {
        Add(node, Expression());
        Expect(":");
        Add(node, Expression());
      });
    } else {
      node = Make(kVariable, Name());
    }
    return node;
  }

  static Value Number(const std::string& text) {
    int64_t integer = 0;
    double real = 0;
    if (absl::SimpleAtoi(text, &integer)) return Value::Int(integer);
    if (text.find_first_of(".eE") != std::string::npos && absl::SimpleAtod(text, &real))
      return Value::Float(real);
    return Value::HugeInt(text);
  }

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Node Parse(std::string_view source) {
  Parser parser(Tokenize(source));
  try {
    return parser.Block({});
  } catch (const Error& error) {
    Fail("line ", parser.line(), ": ", error.what());
  }
}

}  // namespace turnout::jinja
