#include "engine/engine.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"

namespace tidepool {
namespace {

constexpr int kSequence = 0;

Runner load_runner(Model model, Device& device, const Plan& plan, const Progress& progress) {
  const std::array placements = {Runner::Placement{&device, static_cast<int>(model.layers.size())}};
  return {std::move(model), placements, plan.limits, progress};
}

bool is_cancelled(const Request& request) { return request.cancelled && request.cancelled(); }

}  // namespace

int shared_prefix(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<int>(std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin());
}

void check_prompt(const Model& model, const Plan& plan, std::span<const Token> prompt) {
  if (prompt.empty()) fail("the prompt is empty; give some text with -p or -f");
  if (const int window = plan.limits.kv.context; std::ssize(prompt) >= window) {
    const bool short_of_memory = !plan.settings.context && window < model.trained_context;
    fail("the prompt has {} tokens and the window holds {}, the reply included; shorten it, or {}", prompt.size(),
         window,
         short_of_memory ? fmt::format("allow more memory (--max-ctx {} says which is short)", prompt.size() + 1)
                         : fmt::format("raise --max-ctx (the model was trained for {})", model.trained_context));
  }
  for (const Token token : prompt) {
    if (token < 0 || token >= model.vocabulary) {
      fail("the prompt holds token {} and the model knows only {}; use the tokenizer that belongs to it", token,
           model.vocabulary);
    }
  }
}

Engine::Engine(Model model, Tokenizer tokenizer, const Plan& plan, const Progress& progress)
    : plan_(plan),
      tokenizer_(std::move(tokenizer)),
      device_(open_device(plan.device)),
      runner_(load_runner(std::move(model), *device_, plan, progress)) {}

Reply Engine::generate(const Request& request) {
  check_prompt(runner_.model(), plan_, request.prompt);
  pinned_tokens_ = plan_.settings.pin ? request.system_tokens : 0;
  const PagingStats paging_before = runner_.read_stats();

  const Stopwatch prefill;
  Reply reply{.prompt_tokens = static_cast<int>(request.prompt.size()),
              .cached_tokens = rewind_to_shared_prefix(request.prompt)};
  std::optional<Token> token = read_prompt(request);
  reply.read_tokens = exact_tokens_ - reply.cached_tokens;
  reply.prefill_seconds = prefill.seconds();

  const Stopwatch decode;
  reply.finish = Finish::cancelled;
  while (token) {
    if (const std::optional<Finish> finish = accept(*token, request, reply)) {
      reply.finish = *finish;
      break;
    }
    token = step_and_sample(reply_row(*token), request);
    if (exact_tokens_ < std::ssize(history_)) ++reply.partial_steps;
    ++reply.decode_steps;
  }
  reply.decode_seconds = decode.seconds();
  reply.paging = runner_.read_stats() - paging_before;
  return reply;
}

std::vector<float> Engine::force(Token token) {
  const Extension row = reply_row(token);
  history_.push_back(token);
  runner_.forward({&row, 1});
  return runner_.read_logits();
}

void Engine::set_budget(int budget) {
  plan_.limits.kv.recall = plan_.recall_with_budget(budget);
  runner_.set_recall(plan_.limits.kv.recall);
}

// For the token that comes next in history_, which counts as exact if it and all before it attend to everything.
Extension Engine::reply_row(const Token& token) {
  const auto position = static_cast<int>(history_.size());
  if (exact_tokens_ == position && plan_.limits.kv.recall.candidates(position, pinned_tokens_).empty()) ++exact_tokens_;
  return {.sequence = kSequence, .kind = SpanKind::reply, .tokens = {&token, 1}, .pinned_tokens = pinned_tokens_};
}

// Tokens written under partial attention have other keys than the same text read as a prompt, so they are read again.
// So is the prompt's last token, whose logits are needed.
int Engine::rewind_to_shared_prefix(std::span<const Token> prompt) {
  const int shared = shared_prefix(std::span(history_).first(exact_tokens_), prompt.first(prompt.size() - 1));
  if (resume_point_.length > shared) resume_point_ = {};
  if (shared < runner_.length(kSequence))
    runner_.rewind(kSequence, runner_.recurrent() ? resume_point_ : Snapshot{shared});
  exact_tokens_ = runner_.length(kSequence);
  history_.resize(exact_tokens_);
  return exact_tokens_;
}

// Returns the first token of the reply, or nothing if the request was cancelled.
std::optional<Token> Engine::read_prompt(const Request& request) {
  const auto total = static_cast<int>(request.prompt.size());
  const int first = exact_tokens_;
  const int resume_at = runner_.recurrent() ? std::min(request.stable_tokens, total - 1) : 0;
  std::optional<Token> token;
  while (!token && !is_cancelled(request)) {
    if (exact_tokens_ == resume_at && resume_at > resume_point_.length) resume_point_ = runner_.snapshot(kSequence);
    const int end = std::min(exact_tokens_ + plan_.limits.kv.step_rows, exact_tokens_ < resume_at ? resume_at : total);
    const Extension step{.sequence = kSequence,
                         .tokens = std::span(request.prompt).subspan(exact_tokens_, end - exact_tokens_),
                         .outputs = end == total ? 1 : 0};
    if (end == total) {
      token = step_and_sample(step, request);
    } else {
      history_.insert(history_.end(), step.tokens.begin(), step.tokens.end());
      runner_.forward({&step, 1});
      runner_.synchronize();
    }
    exact_tokens_ = end;
    if (request.progress) request.progress("reading the prompt", end - first, total - first);
  }
  return token;
}

Token Engine::step_and_sample(const Extension& extension, const Request& request) {
  history_.insert(history_.end(), extension.tokens.begin(), extension.tokens.end());
  std::vector<LogitEdit> edits;
  const SampleRow row = sample_row(request.sampling, history_, request.prompt.size(), edits);
  runner_.forward({&extension, 1}, {&row, 1}, edits);
  return runner_.read_samples().front();
}

// Adds a token to the reply, and says why the reply ends here if it does.
std::optional<Finish> Engine::accept(Token token, const Request& request, Reply& reply) const {
  if (tokenizer_.ends_generation(token)) return Finish::stop;
  if (request.max_tokens == 0) return Finish::length;
  reply.tokens.push_back(token);
  if (request.on_token) request.on_token(token);
  if (request.max_tokens == std::ssize(reply.tokens)) return Finish::length;
  if (std::ssize(history_) + 1 >= plan_.limits.kv.context) return Finish::window;
  if (is_cancelled(request)) return Finish::cancelled;
  return {};
}

}  // namespace tidepool
