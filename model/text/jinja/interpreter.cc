#include "model/text/jinja/interpreter.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/numeric/int128.h"
#include "model/text/jinja/filters.h"
#include "model/text/jinja/operators.h"
#include "model/text/jinja/print.h"

namespace turnout::jinja {
namespace {

using enum Node::Kind;

// Most templates take tens of steps for each message. That of gpt-oss is quadratic in tool calls, and this
// leaves it room for well over a thousand.
constexpr int64_t kMaxSteps = 100'000'000;
constexpr int64_t kTextBytesPerStep = 256;
constexpr int64_t kItemsPerStep = 8;
constexpr int64_t kStepsPerNamespace = 16;
constexpr int kMaxDepth = 1500;
constexpr int64_t kMaxRange = 100'000;  // As in Jinja's sandbox.

struct Scope {
  std::shared_ptr<Scope> parent;
  absl::flat_hash_map<std::string_view, Value> variables;
};
using ScopePtr = std::shared_ptr<Scope>;

ScopePtr Within(ScopePtr parent) { return std::make_shared<Scope>(std::move(parent)); }

Value Range(const Arguments& arguments) {
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments.Get(has_start, "").integer();
  const int64_t step = arguments.Get(2, "", Value::Int(1)).integer();
  List numbers;
  for (absl::int128 i = has_start ? arguments.positional[0].integer() : 0; step > 0 ? i < stop : i > stop;
       i += step) {
    if (numbers.size() == kMaxRange) Fail("a range has more than ", kMaxRange, " numbers");
    numbers.push_back(Value::Int(static_cast<int64_t>(i)));
  }
  return Value(std::move(numbers));
}

Dict MakeDict(const Arguments& arguments) {
  const Value from = arguments.Get(0, "", Value(List()));
  Dict dict;
  for (const List& pairs : {from.is_list() ? from.list() : from.dict().Pairs(), arguments.named.Pairs()}) {
    for (const Value& pair : pairs) dict.Set(GetItem(pair, Value::Int(0)), GetItem(pair, Value::Int(1)));
  }
  return dict;
}

// Brings the attributes of `loop` up to date.
void DescribeIteration(const List& items, int64_t index, Dict& loop) {
  const int64_t length = std::ssize(items);
  loop.Set("index0", Value::Int(index));
  loop.Set("index", Value::Int(index + 1));
  loop.Set("revindex0", Value::Int(length - index - 1));
  loop.Set("revindex", Value::Int(length - index));
  loop.Set("length", Value::Int(length));
  loop.Set("first", Value::Bool(index == 0));
  loop.Set("last", Value::Bool(index + 1 == length));
  loop.Set("previtem", index > 0 ? items[index - 1] : Value());
  loop.Set("nextitem", index + 1 < length ? items[index + 1] : Value());
  loop.Set("cycle", Value::Callable([index](const Arguments& arguments) {
             return arguments.Get(index % std::max<size_t>(1, arguments.positional.size()), "");
           }));
}

class Interpreter {
 public:
  MarkedText Run(const Node& root, const Dict& variables, absl::Time now) {
    const ScopePtr scope = Within(nullptr);
    const auto define = [&](std::string_view name, Function function) {
      scope->variables[name] = Value::Callable(std::move(function));
    };
    define("range", Range);
    define("dict", [](const Arguments& arguments) { return Value(MakeDict(arguments)); });
    define("namespace", [this](const Arguments& arguments) { return NewNamespace(MakeDict(arguments)); });
    define("raise_exception",
           [](const Arguments& arguments) -> Value { Fail(ToString(arguments.Get(0, "message")).str()); });
    define("strftime_now", [now](const Arguments& arguments) {
      const Value format = arguments.Get(0, "format");
      return Value::String(absl::FormatTime(format.str(), now, absl::LocalTimeZone()),
                           format.text().has_marks());
    });
    for (const auto& [name, value] : variables.entries()) scope->variables[name.str()] = value;
    MarkedText out;
    Execute(root, scope, out);
    return out;
  }

  int line() const { return line_; }

 private:
  enum class Flow { kNext, kBreak, kContinue };

  void Spend(int64_t steps) {
    steps_ += steps;
    if (steps_ > kMaxSteps) Fail("it takes more than ", kMaxSteps, " steps");
  }

  // Charges for making a value.
  Value Made(Value value) {
    if (value.is_string()) Spend(std::ssize(value.str()) / kTextBytesPerStep);
    if (value.is_list()) Spend(value.Length() / kItemsPerStep);
    return value;
  }

  Value NewNamespace(Dict attributes) {
    Spend(kStepsPerNamespace * (1 + std::ssize(attributes.entries())));
    return Value::Namespace(&namespaces_.emplace_back(std::move(attributes)));
  }

  Flow Execute(const Node& node, const ScopePtr& scope, MarkedText& out) {
    const Recursion recursion(depth_, kMaxDepth);
    const std::vector<Node>& children = node.children;
    switch (node.kind) {
      case kBlock:
        for (const Node& statement : children) {
          if (const Flow flow = Execute(statement, scope, out); flow != Flow::kNext) return flow;
        }
        break;
      case kIf:
        for (size_t i = 0; i < children.size(); i += 2) {
          if (Evaluate(children[i], scope).IsTrue()) return Execute(children[i + 1], scope, out);
        }
        break;
      case kFor:
        return Loop(node, scope, out);
      case kSet:
        Assign(children[0], Evaluate(children[1], scope), scope);
        break;
      case kMacro:
        // The scope holds the macro, so the macro must not hold the scope.
        scope->variables[node.name] =
            Value::Callable([this, &node, home = std::weak_ptr(scope)](const Arguments& arguments) {
              return CallMacro(node, Within(home.lock()), arguments);
            });
        break;
      case kBreak:
        return Flow::kBreak;
      case kContinue:
        return Flow::kContinue;
      default:
        out.Append(Made(ToString(Evaluate(node, scope))).text());
        CheckTextSize(out.size());
    }
    return Flow::kNext;
  }

  Flow Loop(const Node& node, const ScopePtr& outer, MarkedText& out) {
    const Node& target = node.children[0];
    const Value all = Evaluate(node.children[1], outer).Items();
    const ScopePtr scope = Within(outer);
    List items;
    for (const Value& item : all.list()) {
      Assign(target, item, scope);
      if (Evaluate(node.children[2], scope).IsTrue()) items.push_back(item);
    }
    if (items.empty()) return Execute(node.children[4], Within(outer), out);
    const Value loop = NewNamespace({});
    for (int64_t index = 0; index < std::ssize(items); ++index) {
      Spend(kStepsPerNamespace);
      DescribeIteration(items, index, loop.attributes());
      // What one iteration sets, the next does not see.
      scope->variables.clear();
      scope->variables["loop"] = loop;
      Assign(target, items[index], scope);
      if (Execute(node.children[3], scope, out) == Flow::kBreak) break;
    }
    loop.attributes() = {};
    return Flow::kNext;
  }

  void Assign(const Node& target, const Value& value, const ScopePtr& scope) {
    if (target.kind == kVariable) {
      scope->variables[target.name] = value;
    } else if (target.kind == kAttribute) {
      Evaluate(target.children[0], scope).attributes().Set(target.name, value);
    } else {
      const Value items = value.Items();
      if (items.list().size() != target.children.size()) {
        Fail("cannot unpack ", items.Length(), " values into ", target.children.size());
      }
      for (size_t i = 0; i < target.children.size(); ++i) Assign(target.children[i], items.list()[i], scope);
    }
  }

  Value CallMacro(const Node& macro, const ScopePtr& scope, const Arguments& arguments) {
    const size_t count = macro.children.size() - 1;
    size_t used = 0;
    for (size_t i = 0; i < count; ++i) {
      const Node& parameter = macro.children[i];
      const bool given = i < arguments.positional.size() || arguments.named.Find(parameter.name) != nullptr;
      used += given;
      Value value = given ? arguments.Get(i, parameter.name) : Evaluate(parameter.children[0], scope);
      scope->variables[parameter.name] = std::move(value);
    }
    if (used < arguments.positional.size() + arguments.named.entries().size()) {
      Fail("the macro '", macro.name, "' got an argument that it does not take");
    }
    return Evaluate(macro.children.back(), scope);
  }

  Arguments EvaluateArguments(std::span<const Node> nodes, const ScopePtr& scope) {
    Arguments arguments;
    for (const Node& node : nodes) {
      if (node.kind == kKeyword) {
        arguments.named.Set(node.name, Evaluate(node.children[0], scope));
      } else {
        arguments.positional.push_back(Evaluate(node, scope));
      }
    }
    return arguments;
  }

  static Value Lookup(std::string_view name, const Scope* scope) {
    for (; scope != nullptr; scope = scope->parent.get()) {
      if (const auto found = scope->variables.find(name); found != scope->variables.end())
        return found->second;
    }
    return Value::Undefined(name);
  }

  Value Evaluate(const Node& node, const ScopePtr& scope) {
    const Recursion recursion(depth_, kMaxDepth);
    Spend(1);
    line_ = node.line;
    const auto child = [&](size_t index) { return Evaluate(node.children[index], scope); };
    switch (node.kind) {
      case kLiteral:
        return node.literal;
      case kVariable:
        return Lookup(node.name, scope.get());
      case kAttribute:
        return GetAttribute(child(0), node.name);
      case kNot:
        return Value::Bool(!child(0).IsTrue());
      case kAnd:
      case kOr: {
        Value left = child(0);
        return left.IsTrue() == (node.kind == kOr) ? left : child(1);
      }
      case kConditional:
        return child(child(0).IsTrue() ? 1 : 2);
      case kCapture: {
        MarkedText out;
        Execute(node.children[0], Within(scope), out);
        return Value(std::move(out));
      }
      case kCall:
      case kFilter:
      case kTest: {
        const Value subject = child(0);
        return Made(Call(node, subject, EvaluateArguments(std::span(node.children).subspan(1), scope)));
      }
      default:
        return Combine(node, EvaluateArguments(node.children, scope).positional);
    }
  }

  static Value Call(const Node& node, const Value& subject, const Arguments& arguments) {
    if (node.kind == kFilter) return GetFilter(node.name)(subject, arguments);
    if (node.kind == kTest) return Value::Bool(GetTest(node.name)(subject, arguments));
    return subject.function()(arguments);
  }

  // The expressions that need all of their operands.
  Value Combine(const Node& node, List operands) {
    switch (node.kind) {
      case kItem: {
        const Value item = GetItem(operands[0], operands[1]);
        const Value& key = node.children[1].literal;
        return item.defined() || !key.is_string() ? item : Value::Undefined(key.str());
      }
      case kSlice:
        return Made(Slice(operands[0], operands[1], operands[2], operands[3]));
      case kArithmetic:
        return Made(Arithmetic(node.name, operands[0], operands[1]));
      case kCompare:
        return Value::Bool(Compare(node.name, operands[0], operands[1]));
      case kDict: {
        Dict dict;
        for (size_t i = 0; i < operands.size(); i += 2) dict.Set(operands[i], operands[i + 1]);
        return Value(std::move(dict));
      }
      default:
        return Value(std::move(operands), node.kind == kTuple ? Value::Type::kTuple : Value::Type::kList);
    }
  }

  std::deque<Dict> namespaces_;
  int64_t steps_ = 0;
  int depth_ = 0;
  int line_ = 0;
};

}  // namespace

MarkedText Render(const Node& root, const Dict& variables, absl::Time now) {
  Interpreter interpreter;
  try {
    return interpreter.Run(root, variables, now);
  } catch (const Error& error) {
    Fail("line ", interpreter.line(), ": ", error.what());
  }
}

}  // namespace turnout::jinja
