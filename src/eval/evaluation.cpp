#include "eval/evaluation.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "service/service.h"
#include "service/shorten.h"
#include "text/text_stream.h"

namespace tidepool::eval {
namespace {

constexpr int kUsualLength = 8192;
constexpr int kAnswerTokens = 40;         // and as many again for each further thing asked for
constexpr int kConversationTokens = 256;  // kept free for the template, the questions and the answers

constexpr size_t kMovedParts = 8;
constexpr uint64_t kSeedsPerHaystack = 8;  // fixed, so that a seed keeps its haystacks as tasks are added

using service::Chat;
using service::PreparedModel;
using service::Role;
using Logits = std::vector<std::vector<float>>;

std::vector<Trial> trials_to_run(const KvConfig& kv, const Options& options) {
  std::vector<int> budgets = options.budgets;
  const bool sweep = options.sweep_budgets && budgets.empty() && kv.partial();
  for (int budget = kMinBudget; sweep && budget <= kv.first_partial_position(); budget *= 2) budgets.push_back(budget);
  std::erase(budgets, kv.budget());
  std::vector<Trial> trials = {{kv.budget()}};
  for (const int budget : budgets) trials.push_back({budget});
  for (const float ratio : options.keep_ratios) trials.push_back({.budget = kv.budget(), .keep_ratio = ratio});
  return trials;
}

size_t best_token(const std::vector<float>& logits) {
  return std::max_element(logits.begin(), logits.end()) - logits.begin();
}

Settings in_full(Settings settings) {
  settings.policy = Policy::exact;
  settings.pool = {};
  settings.budget = settings.dense = {};
  settings.format = {KvType::f16, KvType::f16};
  settings.cache = {};
  settings.draft = {};
  settings.prefill = {};
  settings.compression = {};
  settings.scorer = {};
  return settings;
}

Chat conversation(const Haystack& haystack, const std::string& question) {
  Chat chat{.thinking = {.enabled = false}};
  if (haystack.system) chat.messages.push_back({.role = Role::system, .content = *haystack.system});
  chat.messages.push_back({.role = Role::user, .content = haystack.document + "\n\n" + question});
  return chat;
}

void add_turn(Chat& chat, const std::string& reply, const std::string& question) {
  chat.messages.push_back({.role = Role::assistant, .content = reply});
  chat.messages.push_back({.role = Role::user, .content = question});
}

// The service loads each model and renders the chats. Its engine is asked in tokens, so that a long prompt is tokenized
// once for all trials, and a reply stops at the same token on every run.
class Evaluation {
 public:
  Evaluation(PreparedModel model, const Options& options, const std::string& text, const Progress& progress)
      : model_(std::move(model)), progress_(progress), result_{.plan = model_.plan, .options = options} {
    text_ = tokenizer_.with_bos(tokenizer_.encode(text, Specials::as_text));
    text_.resize(std::min<size_t>(text_.size(), options.lengths.back()));
    result_.text_tokens = static_cast<int>(text_.size());
    const std::vector<std::string> sentences = split_sentences(text);
    if (result_.text_tokens < 2 * options.scored_tokens || sentences.empty()) {
      fail("{} tokens of text are too few to score {}; give more with -f, or lower --scored-tokens", text_.size(),
           options.scored_tokens);
    }
    if (const KvConfig& kv = model_.plan.limits.kv;
        kv.partial() && result_.text_tokens <= kv.first_partial_position()) {
      log_warning(
          "the text ends before recall begins, so the divergence shows the KV type's cost alone; raise --lengths or "
          "give more with -f");
    }
    for (const auto& [name, settings] : options.alternatives)
      result_.comparisons.push_back({.name = name, .plan = alternatives_.emplace_back(prepare(settings)).plan});
    make_haystacks(sentences);
  }

  Result run() {
    const Logits reference = run_in_full(prepare(in_full(model_.config.settings)));
    result_.trials = run_trials(std::move(model_), trials_to_run(result_.plan.limits.kv, result_.options), reference);
    for (size_t i = 0; i < alternatives_.size(); ++i) {
      Comparison& own = result_.comparisons[i];
      own.trial = run_trials(std::move(alternatives_[i]), {{.budget = own.plan.limits.kv.budget()}}, reference).front();
    }
    return std::move(result_);
  }

 private:
  PreparedModel prepare(Settings settings) const {
    service::Config config = model_.config;
    settings.context = result_.options.lengths.back();
    config.settings = with_room_to_move(settings, *settings.context);
    return service::prepare(std::move(config));
  }

  void make_haystacks(const std::vector<std::string>& sentences) {
    const Options& options = result_.options;
    const auto count = [&](std::string_view piece) {
      return static_cast<int>(tokenizer_.encode(piece, Specials::as_text).size());
    };
    for (const int length : options.lengths) {
      for (const Task task : options.tasks) {
        for (int i = 0; i < options.haystacks; ++i) {
          const uint64_t seed =
              ((options.seed * 1000003 + length) * 1009 + i) * kSeedsPerHaystack + static_cast<uint64_t>(task);
          haystacks_.push_back(make_haystack(task, length - kConversationTokens, sentences, count, seed));
          for (const Question& question : haystacks_.back().questions)
            result_.cases.push_back({task, length, question.depth, false, question.text});
        }
      }
    }
  }

  // Calls visit(case index, haystack, question), haystack by haystack. Long texts are slow to tokenize, so each case's
  // request is made once.
  template <typename Visit>
  void for_each_case(std::string_view task, const Visit& visit) {
    size_t index = 0;
    for (const Haystack& haystack : haystacks_) {
      for (const Question& question : haystack.questions) {
        visit(index++, haystack, question);
        if (progress_) progress_(task, index, result_.cases.size());
      }
    }
  }

  bool is_asked(size_t index) const { return result_.options.ask_all || result_.cases[index].solved_in_full; }

  Logits run_in_full(PreparedModel model) {
    service::Service loaded(std::move(model), progress_);
    EngineThread& engine = loaded.engine();
    Trial unused{.budget = engine.plan().limits.kv.budget()};
    for_each_case("asking with full attention", [&](size_t index, const Haystack& haystack, const Question& question) {
      requests_.push_back(request_for(haystack, question));
      Case& own = result_.cases[index];
      own.replies_in_full = ask(engine, requests_.back(), haystack, question, unused);
      own.solved_in_full = question.answered_by(own.replies_in_full.back());
      if (!is_asked(index)) requests_.back() = {};
    });
    return score_text(engine, unused);
  }

  std::vector<Trial> run_trials(PreparedModel model, std::vector<Trial> trials, const Logits& reference) {
    service::Service loaded(std::move(model), progress_);
    EngineThread& engine = loaded.engine();
    reordered_ = nullptr;
    std::optional<Compressor> compressor;
    if (loaded.settings().compression.mode != Compression::off) compressor.emplace(engine);
    for (Trial& trial : trials) {
      trial.solved.resize(result_.cases.size());
      trial.replies.resize(result_.cases.size());
    }
    for_each_case("asking with your settings", [&](size_t index, const Haystack& haystack, const Question& question) {
      if (!is_asked(index)) return;
      for (Trial& trial : trials) {
        trial.replies[index] = compressor ? ask(engine, *compressor, haystack, question, trial)
                                          : ask(engine, requests_[index], haystack, question, trial);
        trial.solved[index] = question.answered_by(trial.replies[index].back());
      }
    });
    for (Trial& trial : trials) {
      trial.block_density = engine.status().totals.paging.block_density();
      const Logits logits = score_text(engine, trial);
      std::vector<double> divergences;
      int agreed = 0;
      for (size_t i = 0; i < logits.size(); ++i) {
        divergences.push_back(kl_divergence(reference[i], logits[i]));
        agreed += best_token(reference[i]) == best_token(logits[i]) ? 1 : 0;
      }
      trial.kl = mean_of_series(divergences);
      trial.top1_agreement = share_of(agreed, static_cast<int>(logits.size()));
    }
    return trials;
  }

  // The logits that follow each of the text's last tokens, which are decoded as if the model had chosen them.
  Logits score_text(EngineThread& engine, Trial& trial) {
    const int scored = result_.options.scored_tokens;
    const int prompt_tokens = result_.text_tokens - scored;
    Logits logits;
    Request request{.prompt = {text_.begin(), text_.begin() + prompt_tokens},
                    .stable_tokens = prompt_tokens,
                    .max_tokens = scored + 1,
                    .sampling = greedy_,
                    .budget = trial.budget,
                    .speculate = false,
                    .logit_rows = scored + 1,
                    .progress = progress_};
    for (int i = 0; i < scored; ++i) request.forced_tokens[i] = text_[prompt_tokens + i];
    request.on_logits = [&](std::span<const float> row) {
      logits.emplace_back(row.begin(), row.end());
      if (progress_) progress_("scoring the text", logits.size(), scored + 1);
    };
    trial.paging = engine.generate(std::move(request)).paging;
    logits.erase(logits.begin());  // the prompt's, which no budget changes
    return logits;
  }

  std::vector<Token> prompt_for(const Chat& chat) const { return renderer_.render(chat).request.prompt; }

  Request request_for(const Chat& chat, const Question& question) const {
    Request rendered = renderer_.render(chat).request;
    return {.prompt = std::move(rendered.prompt),
            .system_tokens = rendered.system_tokens,
            .max_tokens = kAnswerTokens * static_cast<int>(question.answers.size()),
            .sampling = greedy_};
  }

  Request request_for(const Haystack& haystack, const Question& question) {
    if (&question == haystack.questions.data()) without_question_ = prompt_for(conversation(haystack, ""));
    Request request = request_for(conversation(haystack, question.opener.value_or(question.text)), question);
    // Less one, as the line ends may be cut otherwise before a question.
    request.stable_tokens = shared_prefix(without_question_, request.prompt) - 1;
    return request;
  }

  Replies ask(EngineThread& engine, Request request, const Haystack& haystack, const Question& question, Trial& trial) {
    if (engine.plan().limits.moves_text) prefill_in_another_order(engine, haystack);
    Replies replies;
    if (question.opener) {
      Chat chat = conversation(haystack, *question.opener);
      add_turn(chat, replies.emplace_back(reply_to(engine, request, nullptr, trial)), question.text);
      request.prompt = prompt_for(chat);
    }
    replies.push_back(reply_to(engine, request, &question, trial));
    return replies;
  }

  Replies ask(EngineThread& engine, Compressor& compressor, const Haystack& haystack, const Question& question,
              Trial& trial) const {
    const auto reply = [&](const Chat& whole, const Question* awaited) {
      service::Query query{.prompt = whole, .keep_ratio = trial.keep_ratio};
      const Compressed compressed = service::shorten(query, compressor, tokenizer_);
      trial.original_tokens += compressed.original_tokens;
      trial.kept_tokens += compressed.kept_tokens;
      return reply_to(engine, request_for(std::get<Chat>(query.prompt), question), awaited, trial);
    };
    Chat chat = conversation(haystack, question.opener.value_or(question.text));
    Replies replies;
    if (question.opener) add_turn(chat, replies.emplace_back(reply(chat, nullptr)), question.text);
    replies.push_back(reply(chat, &question));
    return replies;
  }

  // Where moved text is reused, the cache first gets the document's parts in reverse order, as a RAG program might have
  // sent them. Nothing else is left in it, so every question is answered from moved text.
  void prefill_in_another_order(EngineThread& engine, const Haystack& haystack) {
    if (std::exchange(reordered_, &haystack) == &haystack) return;
    Haystack other{haystack.system};
    const std::string& text = haystack.document;
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
      end = std::min(text.find_first_of(".\n", begin + text.size() / kMovedParts), text.size() - 1) + 1;
      other.document.insert(0, text, begin, end - begin);
    }
    engine.clear_cache();
    engine.generate({.prompt = prompt_for(conversation(other, "")), .max_tokens = 0});
  }

  // Stops as soon as `question` is answered by words that are complete. An opener's reply stops with its first
  // sentence: what a model adds to that differs with every rounding, and would make the second question another one.
  std::string reply_to(EngineThread& engine, Request request, const Question* question, Trial& trial) const {
    std::string text;
    TextStream stream(tokenizer_);
    request.budget = trial.budget;
    request.on_token = [&](Token token) { text += stream.push(token); };
    request.cancelled = [&] {
      return question != nullptr ? question->answered_by(text + "x") : text.find('.') != std::string::npos;
    };
    const Reply reply = engine.generate(request);
    trial.decode_steps += reply.decode_steps;
    trial.decode_seconds += reply.decode_seconds;
    return text;
  }

  PreparedModel model_;  // under the user's settings. Like the alternatives, it is used up by its trials.
  std::vector<PreparedModel> alternatives_;
  const Sampling greedy_{.temperature = 0, .logit_bias = recommended_sampling(model_.checkpoint).logit_bias};
  const Tokenizer tokenizer_ = model_.tokenizer;
  const service::ChatRenderer renderer_ = model_.renderer;
  const Progress& progress_;
  std::vector<Token> text_;
  std::vector<Haystack> haystacks_;
  std::vector<Request> requests_;  // per case
  std::vector<Token> without_question_;
  const Haystack* reordered_ = nullptr;
  Result result_;
};

}  // namespace

std::optional<Estimate> Tally::score() const {
  return solved_in_full > 0 ? std::optional(share_of(solved, solved_in_full)) : std::nullopt;
}

Tally Result::tally(const Trial& trial, const std::function<bool(const Case&)>& counts) const {
  Tally total;
  for (size_t i = 0; i < cases.size(); ++i) {
    if (!counts(cases[i])) continue;
    ++total.cases;
    total.solved_in_full += cases[i].solved_in_full ? 1 : 0;
    (cases[i].solved_in_full ? total.solved : total.gained) += trial.solved[i] ? 1 : 0;
  }
  return total;
}

Tally Result::tally(const Trial& trial, Task task) const {
  return tally(trial, [task](const Case& each) { return each.task == task; });
}

Tally Result::retrieval(const Trial& trial) const {
  return tally(trial, [](const Case& each) { return is_retrieval(each.task); });
}

Settings with_room_to_move(Settings settings, int context_length) {
  if (settings.cache.reuse.recompute != Recompute::all && !settings.live_tokens)
    settings.live_tokens = 2 * context_length;
  return settings;
}

Options with_defaults(Options options, const PreparedModel& model) {
  const KvConfig& kv = model.plan.limits.kv;
  if (options.lengths.empty()) {
    const int longest =
        std::min(kv.context, std::max(kUsualLength, kv.partial() ? 4 * kv.first_partial_position() : 0));
    if (longest >= 2 * kMinLength) options.lengths.push_back(longest / 2);
    options.lengths.push_back(longest);
  }
  if (options.lengths.front() < kMinLength || options.lengths.back() > kv.context) {
    fail("lengths must lie between {} tokens and the context length, which is {}; change --lengths or --max-ctx",
         kMinLength, kv.context);
  }
  const int most = kv.partial() ? kv.first_partial_position() : 0;
  if (!options.budgets.empty() && (options.budgets.front() < kMinBudget || options.budgets.back() > most))
    fail("--budgets must lie between {} and the dense length, which is {}; change them or --kvflash", kMinBudget, most);
  if (!options.keep_ratios.empty() && model.config.settings.compression.mode == Compression::off)
    fail("--keep-ratios needs compression; add --prefill-compression always");
  if (options.tasks.empty()) {
    for (size_t task = 0; task < kTaskNames.size(); ++task) options.tasks.push_back(static_cast<Task>(task));
  }
  return options;
}

Result evaluate(PreparedModel model, const Options& options, const std::string& text, const Progress& progress) {
  return Evaluation(std::move(model), options, text, progress).run();
}

}  // namespace tidepool::eval
