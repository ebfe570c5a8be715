#include "service/service.h"

#include <algorithm>
#include <random>
#include <utility>

#include "service/messages.h"
#include "service/shorten.h"

namespace tidepool::service {
namespace {

using enum Refusal::Kind;

constexpr int kWorthReadingAhead = 256;  // tokens of a prompt
// Text far beyond any that could fit is refused by its size, since tokenizing it would take seconds.
constexpr size_t kUsualTokenBytes = 4;
constexpr size_t kMostTokenBytes = 16;
constexpr size_t kAlwaysTokenizedBytes = 1 << 20;

uint64_t random_seed() { return std::random_device()(); }

// The bytes that any template would show.
size_t text_bytes(const Prompt& prompt) {
  if (const auto* raw = std::get_if<RawText>(&prompt)) return raw->text.size();
  size_t bytes = 0;
  if (const auto* chat = std::get_if<Chat>(&prompt)) {
    for (const Message& message : chat->messages) bytes += message.content.size();
  }
  return bytes;
}

[[noreturn]] void refuse_as_too_long(size_t tokens, int window) {
  Refusal refusal(prompt_too_long,
                  fmt::format("the prompt has {} tokens and the window holds {}, the reply included", tokens, window));
  refusal.reason = refusal.what();
  refusal.prompt_tokens = static_cast<int>(tokens);
  refusal.window = window;
  throw Refusal(refusal);
}

}  // namespace

Service::Service(const Checkpoint& checkpoint, Model model, const Plan& plan, const Options& options,
                 const Progress& progress)
    : options_(with_defaults(options, checkpoint)),
      tokenizer_(checkpoint),
      renderer_(checkpoint, tokenizer_, options_.chat_template_file, options_.thinking),
      grammars_(tokenizer_, model.vocabulary),
      engine_(std::move(model), tokenizer_, plan, progress) {
  if (plan.compresses()) compressor_.emplace(engine_);
}

std::unique_ptr<EventSource> Service::start(const Query& asked) {
  check_accepting();
  Query query = asked;
  const Compressed compressed = compress(query);
  query.while_starting = {};
  if (const size_t bytes = text_bytes(query.prompt);
      bytes > std::max(kAlwaysTokenizedBytes, kMostTokenBytes * window()))
    refuse_as_too_long(bytes / kUsualTokenBytes, window());
  auto [request, start] = renderer_.render(query.prompt);
  check(query, request);
  const std::optional<GrammarWalk> grammar = grammar_for(query);

  const auto* chat = std::get_if<Chat>(&query.prompt);
  const auto prompt_size = static_cast<int>(request.prompt.size());
  const ReplyLimits limits =
      limits_for(options_, query.max_tokens, chat != nullptr ? chat->thinking : Thinking(), window() - prompt_size);
  request.max_tokens = limits.tokens;
  request.sampling = tidepool::with_defaults(query.sampling, options_.sampling);
  request.sampling.seed = query.seed.value_or(options_.seed.value_or(random_seed()));
  if (query.ignore_eos) suppress(tokenizer_.stops(), engine_.model().vocabulary, request.sampling);
  request.cache_salt = query.cache_salt;
  request.read_cache = query.read_cache;
  request.exact_only = query.exact_only;
  request.exact_prefill = query.exact_prefill;
  request.compressed = compressed;
  const bool may_think = start == ReplyParser::Start::reasoning || (start == ReplyParser::Start::either && can_think());

  auto stream = std::make_unique<Stream>(tokenizer_, prompt_size);
  std::vector<Request> choices;
  for (int i = 0; i < query.choices; ++i, ++request.sampling.seed) {
    const auto constraint =
        grammar || may_think
            ? std::make_shared<ReplyConstraint>(tokenizer_, start, renderer_.think_tags(), limits.thinking_tokens,
                                                options_.closing_words.value_or(""), grammar)
            : nullptr;
    stream->add_choice(choices.emplace_back(request), query, parsing_for(query, start), constraint, notifier_,
                       [this] { --unfinished_; });
  }
  take_places(query.choices);
  for (Request& choice : choices) engine_.submit(std::move(choice));
  if (chat != nullptr && query.choices == 1 && prompt_size >= kWorthReadingAhead &&
      !engine_.plan().settings.cache.reuse_replies)
    stream->on_complete_reply([this, query, system_tokens = request.system_tokens](Message reply) {
      read_ahead(query, system_tokens, std::move(reply));
    });
  return stream;
}

// Scoring is work too, so it holds a place in the queue.
Compressed Service::compress(Query& query) {
  if (query.compression.value_or(engine_.plan().settings.compression.mode) == Compression::off) return {};
  if (!compressor_)
    throw Refusal::because(
        "this server has no scorer for compression; start it with --prefill-compression or --prefill-drafter",
        "prefill_compression");
  take_places(1);
  const std::shared_ptr<void> place(nullptr, [this](void*) { --unfinished_; });
  return shorten(query, *compressor_, tokenizer_);
}

void Service::clear_cache() {
  engine_.clear_cache();
  if (compressor_) compressor_->forget();
}

void Service::check(const Query& query, const Request& request) const {
  if (std::ssize(request.prompt) >= window()) refuse_as_too_long(request.prompt.size(), window());
  if (request.prompt.empty()) throw Refusal::because("the prompt is empty", "prompt");
  const int vocabulary = engine_.model().vocabulary;
  const auto check_token = [&](Token token, const char* field) {
    if (token < 0 || token >= vocabulary)
      throw Refusal::because(fmt::format("{} holds a token beyond the model's {}", field, vocabulary), field,
                             std::to_string(token));
  };
  for (const Token token : request.prompt) check_token(token, "prompt");
  for (const auto& [token, bias] : query.sampling.logit_bias) check_token(token, "logit_bias");
  if (query.sampling.logit_bias.size() > kMaxLogitBiases)
    throw Refusal::because(fmt::format("logit_bias may name at most {} tokens", kMaxLogitBiases), "logit_bias");
}

std::optional<GrammarWalk> Service::grammar_for(const Query& query) {
  AnswerForm form{.schema = query.schema, .grammar = query.grammar, .syntax = renderer_.syntax()};
  if (const auto* chat = std::get_if<Chat>(&query.prompt)) {
    const bool named = chat->tool_choice == ToolChoice::named;
    form.tools = callable_tools(*chat);
    form.only_these_tools = form.tools.size() < chat->tools.size();
    form.one_call = named || !chat->parallel_calls;
    if (named || chat->tool_choice == ToolChoice::required) {
      form.calls = AnswerForm::Calls::required;
      if (form.tools.empty())
        throw Refusal::because("tool_choice asks for a call, and there are no tools", "tool_choice");
    } else if (chat->tool_choice == ToolChoice::none || form.tools.empty()) {
      form.calls = AnswerForm::Calls::forbidden;
      form.tools = chat->tools;
    }
  }
  try {
    return grammars_.walk(form);
  } catch (const Error& error) {
    Refusal refusal(invalid, error.what(), query.grammar ? "grammar" : query.schema ? "response_format" : "tools");
    refusal.reason = refusal.field + " cannot be enforced";
    throw Refusal(refusal);
  }
}

ReplyParser::Options Service::parsing_for(const Query& query, ReplyParser::Start start) const {
  ReplyParser::Options options{
      .start = start, .syntax = renderer_.syntax(), .stops = query.stops, .think = renderer_.think_tags()};
  options.verbatim_answer = query.schema || query.grammar;
  if (start != ReplyParser::Start::plain) options.spelled_end = renderer_.spelled_end();
  if (const auto* chat = std::get_if<Chat>(&query.prompt); chat != nullptr && chat->tool_choice != ToolChoice::none) {
    options.tools = callable_tools(*chat);
    options.one_call = !chat->parallel_calls;
  }
  return options;
}

void Service::take_places(int choices) {
  const int places = engine_.plan().limits.kv.sequences + options_.max_queue;
  if (choices > places) throw Refusal::because(fmt::format("n may be at most {} on this server", places), "n");
  if (unfinished_.fetch_add(choices) + choices <= places) return;
  unfinished_ -= choices;
  throw Refusal(queue_full,
                fmt::format("the queue is full, with {} requests waiting; try again soon", options_.max_queue));
}

// The reply's own keys may be inexact, and the client will send it back without its reasoning or spelled otherwise.
void Service::read_ahead(const Query& query, int system_tokens, Message reply) {
  std::optional<Request> request = renderer_.read_ahead(std::get<Chat>(query.prompt), std::move(reply));
  if (!accepting() || !request || std::ssize(request->prompt) >= window()) return;
  request->system_tokens = system_tokens;
  request->cache_salt = query.cache_salt;
  request->exact_only = query.exact_only;
  request->exact_prefill = query.exact_prefill;
  engine_.submit(std::move(*request));
}

std::vector<Prompt> Service::ways_to_warm(const std::string& text) const {
  std::vector<Prompt> prompts = {RawText{text, true}};
  if (renderer_.can_chat() && !engine_.plan().limits.moves_text)
    prompts.emplace_back(Chat{{{Role::system, text}, {Role::user}}});
  return prompts;
}

}  // namespace tidepool::service
