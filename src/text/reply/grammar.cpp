#include "text/reply/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/printable.h"
#include "text/reply/compiled_form.h"
#include "text/reply/gbnf.h"

namespace tidepool {
namespace {

constexpr int kCompilerThreads = 2;
constexpr int64_t kGbnfCacheBytes = int64_t{256} << 20;
constexpr size_t kMostFormBytes = 512 << 10;
constexpr size_t kMostCachedForms = 32;
constexpr size_t kMostCachedFormBytes = 4 * kMostFormBytes;

bool may_call(const AnswerForm& form) { return !form.tools.empty() && form.calls != AnswerForm::Calls::forbidden; }

// Leaves the GBNF aside.
bool limits_anything(const AnswerForm& form) {
  if (form.grammar) return may_call(form);
  return form.schema || std::ranges::any_of(form.tools, [&](const Tool& tool) {
           return tool.strict || form.only_these_tools || form.calls != AnswerForm::Calls::optional;
         });
}

// All that its CompiledForm depends on.
std::string cache_key(const AnswerForm& form) {
  std::string key = fmt::format("{} {} {} {}", static_cast<int>(form.syntax), static_cast<int>(form.calls),
                                form.one_call, form.grammar.has_value());
  const auto add = [&](std::string_view text) { key.append(fmt::format(" {}:", text.size())).append(text); };
  if (form.schema) add(*form.schema);
  if (!may_call(form)) return key;
  for (const Tool& tool : form.tools) {
    add(tool.name);
    add(tool.strict || form.calls == AnswerForm::Calls::required ? tool.parameters : "any");
  }
  return key;
}

}  // namespace

// With both a GBNF grammar and tools, the answer may follow either.
struct GrammarWalk::State {
  std::vector<Token> stops;
  std::shared_ptr<CompiledForm> form;
  std::optional<schema::Matcher> matcher;
  std::optional<xgrammar::GrammarMatcher> gbnf;
  std::atomic<bool> stuck = false;
};

GrammarWalk::GrammarWalk(std::unique_ptr<State> state) : state_(std::move(state)) {}

GrammarWalk::GrammarWalk(const GrammarWalk& other)
    : state_(
          new State{other.state_->stops, other.state_->form, other.state_->matcher, {}, other.state_->stuck.load()}) {
  if (other.state_->gbnf) state_->gbnf = other.state_->gbnf->Fork();
}

GrammarWalk::~GrammarWalk() = default;

void GrammarWalk::allowed(std::span<uint32_t> bits) {
  std::ranges::fill(bits, 0);
  if (state_->gbnf) {
    auto words = static_cast<int64_t>(bits.size());
    DLTensor tensor{bits.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
    state_->gbnf->FillNextTokenBitmask(&tensor);
  }
  if (state_->form) state_->form->add_allowed(*state_->matcher, bits);
  if (std::ranges::any_of(bits, [](uint32_t word) { return word != 0; })) return;
  if (state_->stops.empty()) fail("no token can continue the answer under this schema or grammar; loosen it");
  state_->stuck = true;
  for (const Token stop : state_->stops) schema::add_token(bits, stop);
}

void GrammarWalk::accept(Token token) {
  if (state_->gbnf && !state_->gbnf->AcceptToken(token)) state_->gbnf.reset();
  if (state_->form) state_->form->accept(*state_->matcher, token);
}

bool GrammarWalk::stuck() const { return state_->stuck; }

bool GrammarWalk::keeps(std::string_view answer, std::span<const Call> calls) const {
  return !state_->stuck && (!state_->form || state_->form->keeps(answer, calls));
}

// Sorting the vocabulary takes a moment, so it waits for prepare(), the first form, or the first GBNF.
class Grammars::Compiler {
 public:
  Compiler(Tokenizer tokenizer, int logits) : tokenizer_(std::move(tokenizer)), logits_(logits) {
    std::ranges::copy_if(tokenizer_.stops(), std::back_inserter(stops_), [&](Token stop) { return stop < logits; });
  }

  const std::vector<Token>& stops() const { return stops_; }

  std::shared_ptr<const schema::Vocabulary> vocabulary() {
    const std::lock_guard lock(mutex_);
    if (!vocabulary_) vocabulary_ = std::make_shared<schema::Vocabulary>(pieces(), stops_);
    return vocabulary_;
  }

  xgrammar::GrammarMatcher compile_gbnf(const std::string& gbnf) {
    if (gbnf.size() > kMostFormBytes) fail("the grammar has over {} KiB; make it smaller", kMostFormBytes >> 10);
    std::call_once(xgrammar_made_, [&] {
      xgrammar_.emplace(xgrammar::TokenizerInfo(pieces(), xgrammar::VocabType::RAW, logits_, stops_), kCompilerThreads,
                        /*cache_enabled=*/true, kGbnfCacheBytes, /*enable_dynamic_compilation=*/true);
    });
    try {
      return xgrammar::GrammarMatcher(xgrammar_->CompileGrammar(gbnf_to_ebnf(gbnf, tokenizer_)));
    } catch (const std::exception& error) {
      fail("the grammar cannot be enforced: {}", printable(error.what(), 300));
    }
  }

  std::shared_ptr<CompiledForm> compile(const AnswerForm& form) {
    std::string key = cache_key(form);
    if (key.size() > kMostFormBytes)
      fail("the schemas to enforce have over {} KiB together; make them smaller, or fewer tools strict",
           kMostFormBytes >> 10);
    std::unique_lock lock(mutex_);
    if (const auto known = std::ranges::find(forms_, key, &Cached::first); known != forms_.end()) {
      forms_.splice(forms_.begin(), forms_, known);
      return known->second;
    }
    lock.unlock();
    auto compiled = std::make_shared<CompiledForm>(form, vocabulary());
    lock.lock();
    cached_bytes_ += forms_.emplace_front(std::move(key), compiled).first.size();
    for (; forms_.size() > kMostCachedForms || cached_bytes_ > kMostCachedFormBytes; forms_.pop_back())
      cached_bytes_ -= forms_.back().first.size();
    return compiled;
  }

 private:
  using Cached = std::pair<std::string, std::shared_ptr<CompiledForm>>;

  // Empty for a token that no answer shows.
  std::vector<std::string> pieces() const {
    std::vector<std::string> pieces(logits_);
    for (Token token = 0; token < std::min(logits_, tokenizer_.size()); ++token) {
      if (!tokenizer_.is_control(token)) pieces[token] = tokenizer_.piece(token);
    }
    return pieces;
  }

  Tokenizer tokenizer_;
  int logits_;
  std::vector<Token> stops_;
  std::once_flag xgrammar_made_;
  std::optional<xgrammar::GrammarCompiler> xgrammar_;

  std::mutex mutex_;
  std::shared_ptr<const schema::Vocabulary> vocabulary_;
  std::list<Cached> forms_;  // the latest first
  size_t cached_bytes_ = 0;  // of their keys
};

Grammars::Grammars(Tokenizer tokenizer, int logits)
    : compiler_(std::make_unique<Compiler>(std::move(tokenizer), logits)) {}
Grammars::~Grammars() = default;

void Grammars::prepare() { schema::Masker(*compiler_->vocabulary()).prepare(schema::kJsonQuoting); }

std::optional<GrammarWalk> Grammars::walk(const AnswerForm& form) {
  if (form.grammar && form.schema) fail("an answer can follow a grammar or a schema, but not both");
  std::unique_ptr<GrammarWalk::State> state(new GrammarWalk::State{compiler_->stops()});
  if (form.grammar && form.calls != AnswerForm::Calls::required) state->gbnf = compiler_->compile_gbnf(*form.grammar);
  if (limits_anything(form)) {
    state->form = compiler_->compile(form);
    state->matcher = state->form->start();
  }
  if (!state->gbnf && !state->form) return {};
  return GrammarWalk(std::move(state));
}

}  // namespace tidepool
