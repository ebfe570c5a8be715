#include "text/jinja/interpreter.h"

#include <algorithm>

#include "base/printable.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/context.h"
#include "text/jinja/nesting.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace tidepool::jinja {
namespace {

using Node = Expression::Type;

constexpr int kDeepestEvaluation = 600;  // blocks and expressions, across macro calls

// The template, an iteration of a loop, or a call of a macro. A branch has no scope of its own.
struct Scope {
  std::shared_ptr<Scope> outer;
  Variables variables;
};

using ScopePtr = std::shared_ptr<Scope>;

class Interpreter {
 public:
  explicit Interpreter(size_t allowance) : context_(allowance) {}

  MarkedText render(const Block& program, Variables variables) {
    const ScopePtr scope = new_scope(nullptr);
    scope->variables = std::move(variables);
    try {
      return capture(program, scope);
    } catch (const Error& error) {
      fail("line {}: {}", line_, error.what());
    }
  }

 private:
  enum class Flow : uint8_t { onward, break_loop, continue_loop };

  ScopePtr new_scope(const ScopePtr& outer) {
    context_.spend(kStepWork);
    return std::make_shared<Scope>(Scope{outer});
  }

  MarkedText capture(const Block& block, const ScopePtr& scope) {
    TextBuilder out(context_);
    run(block, scope, out);
    return out.take();
  }

  Flow run(const Block& block, const ScopePtr& scope, TextBuilder& out) {
    const Nesting nesting(depth_, kDeepestEvaluation);
    for (const Statement& statement : block) {
      if (const Flow flow = run(statement, scope, out); flow != Flow::onward) return flow;
    }
    return Flow::onward;
  }

  Flow run(const Statement& statement, const ScopePtr& scope, TextBuilder& out) {
    context_.spend(kStepWork);
    switch (statement.type) {
      case Statement::Type::print:
      case Statement::Type::set:
        return run_value(statement, scope, out);
      case Statement::Type::branch:
        return run_branch(statement, scope, out);
      case Statement::Type::loop:
        return run_loop(statement, scope, out);
      case Statement::Type::macro:
        assign(statement.expressions[0], make_macro(statement, scope), *scope);
        return Flow::onward;
      case Statement::Type::scope:
        return run(statement.blocks[0], new_scope(scope), out);
      case Statement::Type::break_loop:
        return Flow::break_loop;
      default:
        return Flow::continue_loop;
    }
  }

  Flow run_value(const Statement& statement, const ScopePtr& scope, TextBuilder& out) {
    if (!statement.blocks.empty()) {
      TextBuilder body(context_);
      if (const Flow flow = run(statement.blocks[0], new_scope(scope), body); flow != Flow::onward) return flow;
      block_text_ = body.take();
    }
    const Value value = evaluate(statement.expressions[0], *scope);
    if (statement.type == Statement::Type::set) {
      assign(statement.expressions[1], value, *scope);
    } else {
      out.append(to_text(context_, value).text());
    }
    return Flow::onward;
  }

  Flow run_branch(const Statement& branch, const ScopePtr& scope, TextBuilder& out) {
    size_t taken = 0;
    while (taken < branch.expressions.size() && !evaluate(branch.expressions[taken], *scope).truthy()) ++taken;
    return taken < branch.blocks.size() ? run(branch.blocks[taken], scope, out) : Flow::onward;
  }

  Flow run_loop(const Statement& loop, const ScopePtr& scope, TextBuilder& out) {
    const auto scope_for = [&](const Value& item) {
      ScopePtr iteration = new_scope(scope);
      assign(loop.expressions[1], item, *iteration);
      return iteration;
    };
    Value items = iterate(context_, evaluate(loop.expressions[0], *scope));
    if (loop.expressions.size() > 2) {
      List kept;
      for (const Value& item : items.list().items) {
        if (evaluate(loop.expressions[2], *scope_for(item)).truthy()) kept.items.push_back(item);
      }
      items = std::move(kept);
    }
    const std::vector<Value>& list = items.list().items;
    if (list.empty() && loop.blocks.size() > 1) return run(loop.blocks[1], new_scope(scope), out);
    for (int64_t index = 0; index < std::ssize(list); ++index) {
      const ScopePtr iteration = scope_for(list[index]);
      iteration->variables["loop"] = Loop{items, index};
      if (run(loop.blocks[0], iteration, out) == Flow::break_loop) break;
    }
    return Flow::onward;
  }

  // The scope holds the macro, so the macro must not hold the scope.
  Function make_macro(const Statement& macro, const ScopePtr& scope) {
    return {[this, &macro, enclosing = std::weak_ptr(scope)](const Call& call) {
      return call_macro(macro, enclosing.lock(), call);
    }};
  }

  Value call_macro(const Statement& macro, const ScopePtr& enclosing, const Call& call) {
    const std::string& name = macro.expressions[0].name;
    if (!enclosing) fail("the macro '{}' is called outside the block that defines it", printable(name));
    const ScopePtr scope = new_scope(enclosing);
    size_t position = 0;
    size_t used = 0;
    for (const Expression& parameter : macro.expressions[1].operands) {
      const Value* given = call.find(position++, parameter.name);
      if (given != nullptr) ++used;
      assign(parameter, given != nullptr ? *given : evaluate(parameter.operands[0], *scope), *scope);
    }
    if (used < call.positional.size() + call.named.size()) {
      fail("the macro '{}' is given an argument that it does not take", printable(name));
    }
    return capture(macro.blocks[0], scope);
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    context_.spend(kValueWork + target.name.size());
    if (target.type == Node::tuple) {
      const Value list = iterate(context_, value);
      const std::vector<Value>& items = list.list().items;
      if (items.size() != target.operands.size())
        fail("{} values are unpacked into {} names", items.size(), target.operands.size());
      for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
    } else if (target.type == Node::attribute) {
      evaluate(target.operands[0], scope).name_space()[target.name] = value;
    } else {
      scope.variables[target.name] = value;
    }
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    const Nesting nesting(depth_, kDeepestEvaluation);
    line_ = expression.line;
    context_.spend(kStepWork + expression.name.size());
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
    switch (expression.type) {
      case Node::literal:
        return expression.value;
      case Node::variable:
        return look_up(expression.name, scope);
      case Node::block_text:
        return block_text_;
      case Node::keyword:
        return operand(0);
      case Node::negation:
        return !operand(0).truthy();
      case Node::conditional:
        return operand(operand(0).truthy() ? 1 : 2);
      case Node::conjunction:
      case Node::disjunction: {
        const Value left = operand(0);
        return left.truthy() == (expression.type == Node::disjunction) ? left : operand(1);
      }
      case Node::comparison:
        return holds(expression, scope);
      case Node::call:
      case Node::filter:
      case Node::test:
        return invoke(expression, scope);
      default: {
        std::vector<Value> operands;
        operands.reserve(expression.operands.size());
        for (size_t i = 0; i < expression.operands.size(); ++i) operands.push_back(operand(i));
        return combine(expression, std::move(operands));
      }
    }
  }

  // The expressions that evaluate all of their operands.
  Value combine(const Expression& expression, std::vector<Value> operands) {
    switch (expression.type) {
      case Node::attribute:
        return get_attribute(context_, operands[0], expression.name);
      case Node::item:
        return get_item(context_, operands[0], operands[1]);
      case Node::slice:
        return get_slice(context_, operands[0], operands[1], operands[2], operands[3]);
      case Node::arithmetic:
        return arithmetic(context_, expression.name, operands[0], operands[1]);
      case Node::dict: {
        Dict dict;
        for (size_t i = 0; i < operands.size(); i += 2) set_key(context_, dict, operands[i], operands[i + 1]);
        return dict;
      }
      default:
        return List{std::move(operands), expression.type == Node::tuple ? List::Form::tuple : List::Form::list};
    }
  }

  Value look_up(const std::string& name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->outer.get()) {
      context_.spend(name.size());
      if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
    }
    const Builtin global = find_global(name);
    return global != nullptr ? Value(Function{global}) : Value();
  }

  bool holds(const Expression& chain, const Scope& scope) {
    Value left = evaluate(chain.operands[0], scope);
    for (const Expression& link : std::span(chain.operands).subspan(1)) {
      Value right = evaluate(link, scope);
      if (!compare(context_, link.name, left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  Value invoke(const Expression& expression, const Scope& scope) {
    const Expression& first = expression.operands[0];
    Call call{context_, evaluate(first, scope)};
    for (const Expression& argument : std::span(expression.operands).subspan(1)) {
      if (argument.type == Node::keyword) {
        call.named.emplace_back(argument.name, evaluate(argument, scope));
      } else {
        call.positional.push_back(evaluate(argument, scope));
      }
    }
    if (expression.type == Node::filter) return apply_filter(expression.name, call);
    if (expression.type == Node::test) return apply_test(expression.name, call);
    const Value callee = call.subject;
    if (!callee.is(Kind::function)) fail("'{}' is called but is {}", printable(first.name), callee.kind_name());
    call.subject = callee.function().subject;
    return callee.function().run(call);
  }

  Context context_;
  Value block_text_;  // read first of all by the expression that follows a captured block
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

MarkedText render(const Block& program, Variables variables, size_t allowance) {
  return Interpreter(allowance).render(program, std::move(variables));
}

}  // namespace tidepool::jinja
