#include "service/service.h"

#include <algorithm>
#include <random>
#include <utility>

#include "base/log.h"
#include "service/messages.h"
#include "service/shorten.h"

namespace tidepool::service {
namespace {

using enum Refusal::Kind;

uint64_t random_seed() { return std::random_device()(); }

}  // namespace

Service::Service(PreparedModel prepared, const Progress& progress)
    : settings_(std::move(prepared.config.settings)),
      options_(std::move(prepared.config.options)),
      prompt_limits_(prepared.model, prepared.plan, settings_),
      tokenizer_(std::move(prepared.tokenizer)),
      renderer_(std::move(prepared.renderer)),
      grammars_(tokenizer_, prepared.model.vocabulary),
      sorting_(std::async(std::launch::async, [this] { grammars_.prepare(); })),
      engine_(std::move(prepared.model), tokenizer_, prepared.plan, progress),
      idle_prefill_(engine_, renderer_, tokenizer_, prompt_limits_) {
  if (prepared.plan.compresses()) compressor_.emplace(engine_);
}

std::unique_ptr<EventSource> Service::start_valid(Query query) {
  std::optional<Query> uncompressed;
  if (compression_for(query) == Compression::automatic && query.read_cache) uncompressed = query;
  const Compressed compressed = compress(query, uncompressed);
  query.while_starting = {};
  prompt_limits_.check_text(query.prompt);
  auto [request, start] = renderer_.render(query.prompt);
  prompt_limits_.check_tokens(request.prompt);
  for (const auto& [token, bias] : query.sampling.logit_bias) prompt_limits_.check_token(token, "logit_bias");
  const std::optional<GrammarWalk> grammar = grammar_for(query);

  const auto* chat = std::get_if<Chat>(&query.prompt);
  const auto prompt_size = static_cast<int>(request.prompt.size());
  const int room = context_length() - prompt_size;
  const ReplyLimits limits =
      limits_for(options_, query.max_tokens, chat != nullptr ? chat->thinking : Thinking(), room);
  // Left unset, it lets the reply say that the context was full.
  if (limits.tokens < room) request.max_tokens = limits.tokens;
  request.compressed = compressed;
  complete(query, request);
  const bool may_think = start == ReplyParser::Start::reasoning || (start == ReplyParser::Start::either && can_think());
  const bool constrained = grammar || (may_think && limits.thinking_tokens < limits.tokens);

  auto stream = std::make_unique<Stream>(tokenizer_, prompt_size);
  std::vector<Request> choices;
  for (int i = 0; i < query.choices; ++i, ++request.sampling.seed) {
    const auto constraint = constrained ? std::make_shared<ReplyConstraint>(
                                              tokenizer_, start, renderer_.think_tags(), limits.thinking_tokens,
                                              options_.closing_words.value_or(""), grammar)
                                        : nullptr;
    stream->add_choice(choices.emplace_back(request), query, parsing_for(query, start), constraint, notifier_,
                       [this] { --unfinished_; });
  }
  take_places(query.choices);
  for (int submitted = 0; submitted < query.choices; ++submitted) {
    try {
      engine_.submit(std::move(choices[submitted]));
    } catch (...) {
      unfinished_ -= query.choices - submitted;
      throw;
    }
  }
  if (query.prefill_next_turn && query.write_cache && query.choices == 1) {
    if (!compressed.any()) uncompressed.reset();
    stream->on_complete_reply(
        [this, query, whole = std::move(uncompressed), system_tokens = request.system_tokens](const Answer& answer) {
          if (accepting()) idle_prefill_.after_reply(query, whole, system_tokens, answer);
        });
  }
  return stream;
}

Finished Service::generate(const Query& query, const std::function<void(const Event&)>& on_event) {
  TIDEPOOL_ASSERT(query.choices == 1);
  const std::unique_ptr<EventSource> source = start(query);
  while (true) {
    std::optional<Event> event = source->next(std::chrono::seconds(1));
    if (!event) continue;
    if (const auto* failure = std::get_if<Failed>(&event->what)) throw Refusal(failure->why);
    if (on_event) on_event(*event);
    if (auto* finished = std::get_if<Finished>(&event->what)) return std::move(*finished);
  }
}

std::vector<Token> Service::prompt_tokens(const Prompt& prompt) const {
  validate(prompt);
  return renderer_.render(prompt).request.prompt;
}

// Adds to a rendered request how it is sampled and cached.
void Service::complete(const Query& query, Request& request) const {
  request.sampling = sampling_for(options_, query.sampling);
  request.sampling.seed = query.seed.value_or(options_.seed.value_or(random_seed()));
  if (query.ignore_eos) suppress(tokenizer_.stops(), engine_.model().vocabulary, request.sampling);
  request.forced_tokens = query.forced_tokens;
  request.progress = query.progress;
  request.cache_salt = query.cache_salt;
  request.read_cache = query.read_cache;
  request.write_cache = query.write_cache;
  request.exact_only = query.exact_only;
  request.exact_prefill = query.exact_prefill;
  request.speculate = query.speculate;
  // Keys can be cut anywhere, but recurrent state is found only where it was saved.
  const bool saves_states = engine_.model().stateful() && settings_.cache.folder;
  if (saves_states && !query.layout.file_ends.empty() && !request.compressed.any())
    renderer_.mark_files(query.prompt, query.layout.file_ends, request);
}

// Scoring is work too, so it holds a place in the queue.
Compressed Service::compress(Query& query, const std::optional<Query>& uncompressed) {
  if (compression_for(query) == Compression::off) return {};
  if (!compressor_)
    throw Refusal::because(
        "this server has no scorer for compression; start it with --prefill-compression or --prefill-drafter",
        "prefill_compression");
  take_places(1);
  const std::shared_ptr<void> place(nullptr, [this](void*) { --unfinished_; });
  return shorten(query, *compressor_, tokenizer_,
                 [&] { return uncompressed ? idle_prefill_.uncached_bytes(*uncompressed) : std::nullopt; });
}

void Service::clear_cache() {
  engine_.clear_cache();
  if (compressor_) compressor_->forget();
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

std::vector<Prompt> Service::ways_to_warm(const std::string& text) const {
  std::vector<Prompt> prompts = {RawText{.text = text, .plain = true}};
  if (renderer_.can_chat() && !engine_.plan().limits.moves_text)
    prompts.emplace_back(Chat{.messages = {{.role = Role::system, .content = text}, {.role = Role::user}}});
  return prompts;
}

std::unique_ptr<Service> load(PreparedModel prepared, const Progress& progress) {
  announce(prepared);
  const std::vector<std::string> texts = std::move(prepared.config.warm);
  auto service = std::make_unique<Service>(std::move(prepared), progress);
  log_info("device   {}", service->engine().device_name());
  for (const std::string& text : texts) {
    for (const Prompt& prompt : service->ways_to_warm(text))
      log_info("warmed   {} tokens", service->generate(warming(prompt)).reply.prompt_tokens);
  }
  return service;
}

std::unique_ptr<Service> load(const Config& config, const Progress& progress) {
  return load(prepare(config, progress), progress);
}

}  // namespace tidepool::service
