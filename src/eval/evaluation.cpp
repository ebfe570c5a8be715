#include "eval/evaluation.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "service/service.h"
#include "service/shorten.h"
#include "text/text_stream.h"

namespace tidepool::eval {
namespace {

constexpr int kUsualLength = 8192;
constexpr int kConversationTokens = 256;  // kept free for the template, the questions and the answers

constexpr size_t kMovedParts = 8;

using service::Chat;
using service::PreparedModel;
using service::Role;
using Logits = std::vector<std::vector<float>>;

// At the plan's own budget, and at those others that it allows.
std::vector<Trial> trials_at(const KvConfig& kv, const std::vector<int>& budgets) {
  std::vector<Trial> trials = {{.budget = kv.budget()}};
  for (const int budget : budgets) {
    if (kv.partial() && budget != kv.budget() && budget <= kv.first_partial_position())
      trials.push_back({.budget = budget});
  }
  return trials;
}

std::vector<Trial> own_trials(const KvConfig& kv, const Options& options) {
  std::vector<int> budgets = options.budgets;
  const bool sweep = options.sweep_budgets && budgets.empty() && kv.partial();
  for (int budget = kMinBudget; sweep && budget <= kv.first_partial_position(); budget *= 2) budgets.push_back(budget);
  std::vector<Trial> trials = trials_at(kv, budgets);
  for (const float ratio : options.keep_ratios) trials.push_back({.budget = kv.budget(), .keep_ratio = ratio});
  return trials;
}

// Calls visit(item) for each, on so many threads.
template <typename Item, typename Visit>
void visit_at_once(std::vector<Item>& items, int threads, const Visit& visit) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(threads);
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (size_t i = next++; i < items.size(); i = next++) visit(items[i]);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

size_t best_token(const std::vector<float>& logits) {
  return std::max_element(logits.begin(), logits.end()) - logits.begin();
}

Settings in_full(Settings settings, KvType type) {
  settings.policy = Policy::exact;
  settings.pool = {};
  settings.budget = settings.dense = {};
  settings.format = {type, type};
  settings.cache = {};
  settings.draft = {.source = std::string(DraftSettings::kOff)};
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

// A question, with its request. Long texts are slow to tokenize, so that is made once for all trials.
struct Probe {
  Question question;
  size_t first_case = 0;  // each check is one
  Request request;
};

struct Document {
  Haystack haystack;
  std::vector<Token> bare_prompt;  // with an empty question
  std::vector<Probe> probes;
};

// The service loads each model and renders the chats. Its engine is asked in tokens, so that a long prompt is tokenized
// once for all trials, and a reply stops at the same token on every run.
class Evaluation {
 public:
  Evaluation(PreparedModel model, const Options& options, const Texts& texts, const Progress& progress)
      : model_(std::move(model)), progress_(progress), result_{.plan = model_.plan, .options = options} {
    text_ = tokenizer_.with_bos(tokenizer_.encode(texts.prose, Specials::as_text));
    text_.resize(std::min<size_t>(text_.size(), options.lengths.back()));
    result_.text_tokens = static_cast<int>(text_.size());
    const Filler filler{.sentences = split_sentences(texts.prose), .code_lines = split_lines(texts.code)};
    if (result_.text_tokens < 2 * options.scored_tokens || filler.sentences.empty()) {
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
    make_documents(filler);
  }

  Result run() {
    const Options& options = result_.options;
    const Logits reference = run_in_full(prepare(in_full(model_.config.settings, KvType::f16)));
    if (!options.skip_noise) {
      PreparedModel rounded = prepare(in_full(model_.config.settings, KvType::q8_0));
      Comparison& noise = result_.noise.emplace(Comparison{.name = "noise", .plan = rounded.plan});
      noise.trials = trials_at(noise.plan.limits.kv, {});
      run_trials("measuring the noise", std::move(rounded), reference, noise.trials);
    }
    result_.trials = own_trials(result_.plan.limits.kv, options);
    run_trials("asking with your settings", std::move(model_), reference, result_.trials);
    for (size_t i = 0; i < alternatives_.size(); ++i) {
      Comparison& other = result_.comparisons[i];
      other.trials = trials_at(other.plan.limits.kv, options.budgets);
      run_trials("asking with other settings", std::move(alternatives_[i]), reference, other.trials);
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

  void make_documents(const Filler& filler) {
    const Options& options = result_.options;
    const auto count = [&](std::string_view piece) {
      return static_cast<int>(tokenizer_.encode(piece, Specials::as_text).size());
    };
    for (const int length : options.lengths) {
      for (const Task task : options.tasks) {
        for (int i = 0; i < options.haystacks; ++i) {
          Document& document = documents_.emplace_back();
          document.haystack = make_haystack(task, length - kConversationTokens, filler, count,
                                            haystack_seed(options.seed, task, length, i));
          document.bare_prompt = prompt_for(conversation(document.haystack, ""));
          for (const Question& question : document.haystack.questions) {
            document.probes.push_back({.question = question, .first_case = result_.cases.size()});
            for (const Check& check : question.checks)
              result_.cases.push_back(
                  {.task = task, .length = length, .depth = check.depth, .question = question.text});
          }
        }
      }
    }
  }

  bool is_asked(const Probe& probe) const {
    const auto cases = std::span(result_.cases).subspan(probe.first_case, probe.question.checks.size());
    return result_.options.ask_all || std::ranges::any_of(cases, &Case::solved_in_full);
  }

  // Calls answer(document, probe, trial) for every probe and trial, document by document, and judges the replies.
  template <typename Answer>
  void ask_each(std::string_view task, EngineThread& engine, std::span<Trial> trials, const Answer& answer) {
    size_t done = 0;
    size_t total = 0;
    for (const Document& document : documents_) total += document.probes.size() * trials.size();
    for (Trial& trial : trials) {
      trial.solved.resize(result_.cases.size());
      trial.replies.resize(result_.cases.size());
    }
    for (Document& document : documents_) {
      if (engine.plan().limits.moves_text && !document.probes.empty())
        prefill_in_another_order(engine, document.haystack);
      for (Trial& trial : trials) {
        visit_at_once(document.probes, engine.plan().limits.kv.sequences, [&](Probe& probe) {
          const Replies replies = answer(document, probe, trial);
          const std::scoped_lock lock(mutex_);
          size_t index = probe.first_case;
          for (const Check& check : probe.question.checks) {
            trial.solved[index] = check.met_by(replies.back());
            trial.replies[index++] = replies;
          }
          if (progress_) progress_(task, ++done, total);
        });
      }
    }
  }

  Logits run_in_full(PreparedModel model) {
    service::Service loaded(std::move(model), progress_);
    EngineThread& engine = loaded.engine();
    result_.device = engine.device_name();
    Trial full{.budget = engine.plan().limits.kv.budget()};
    ask_each("asking with full attention", engine, {&full, 1},
             [&](const Document& document, Probe& probe, Trial& trial) {
               probe.request = first_request(document, probe.question);
               return ask(engine, document.haystack, probe, trial);
             });
    for (size_t i = 0; i < result_.cases.size(); ++i) {
      result_.cases[i].solved_in_full = full.solved[i];
      result_.cases[i].replies_in_full = std::move(full.replies[i]);
    }
    for (Document& document : documents_)
      std::erase_if(document.probes, [&](const Probe& probe) { return !is_asked(probe); });
    return score_text(engine, full);
  }

  void run_trials(std::string_view task, PreparedModel model, const Logits& reference, std::span<Trial> trials) {
    service::Service loaded(std::move(model), progress_);
    EngineThread& engine = loaded.engine();
    std::optional<Compressor> compressor;
    if (loaded.settings().compression.mode != Compression::off) compressor.emplace(engine);
    ask_each(task, engine, trials, [&](const Document& document, const Probe& probe, Trial& trial) {
      const Haystack& haystack = document.haystack;
      return compressor ? ask(engine, *compressor, haystack, probe.question, trial)
                        : ask(engine, haystack, probe, trial);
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
    if (!question.lead.empty())
      std::ranges::copy(tokenizer_.encode(question.lead, Specials::as_text), std::back_inserter(rendered.prompt));
    return {.prompt = std::move(rendered.prompt),
            .system_tokens = rendered.system_tokens,
            .max_tokens = question.max_tokens,
            .sampling = greedy_};
  }

  Request first_request(const Document& document, const Question& question) const {
    Request request = request_for(conversation(document.haystack, question.opener.value_or(question.text)), question);
    // Less one, as the line ends may be cut otherwise before a question.
    request.stable_tokens = shared_prefix(document.bare_prompt, request.prompt) - 1;
    return request;
  }

  Replies ask(EngineThread& engine, const Haystack& haystack, const Probe& probe, Trial& trial) const {
    const Question& question = probe.question;
    Request request = probe.request;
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
      {
        const std::scoped_lock lock(mutex_);
        trial.original_tokens += compressed.original_tokens;
        trial.kept_tokens += compressed.kept_tokens;
      }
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
  void prefill_in_another_order(EngineThread& engine, const Haystack& haystack) const {
    Haystack other{haystack.system};
    const std::string& text = haystack.document;
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
      end = std::min(text.find_first_of(".\n", begin + text.size() / kMovedParts), text.size() - 1) + 1;
      other.document.insert(0, text, begin, end - begin);
    }
    engine.clear_cache();
    engine.generate({.prompt = prompt_for(conversation(other, "")), .max_tokens = 0});
  }

  // Stops as soon as `question` is settled. An opener's reply stops with its first
  // sentence: what a model adds to that differs with every rounding, and would make the second question another one.
  std::string reply_to(EngineThread& engine, Request request, const Question* question, Trial& trial) const {
    std::string text = question != nullptr ? question->lead : "";
    TextStream stream(tokenizer_);
    request.budget = trial.budget;
    request.on_token = [&](Token token) { text += stream.push(token); };
    request.cancelled = [&] {
      return question != nullptr ? question->settled_by(text) : text.find('.') != std::string::npos;
    };
    const Reply reply = engine.generate(request);
    const std::scoped_lock lock(mutex_);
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
  std::vector<Document> documents_;
  mutable std::mutex mutex_;  // guards the trials while questions are asked together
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
    std::erase(options.tasks, Task::reasoning);
  }
  return options;
}

Result evaluate(PreparedModel model, const Options& options, const Texts& texts, const Progress& progress) {
  return Evaluation(std::move(model), options, texts, progress).run();
}

}  // namespace tidepool::eval
