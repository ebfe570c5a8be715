#include "engine/compress/compressor.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/stopwatch.h"
#include "engine/compress/passages.h"
#include "engine/compress/relevance.h"
#include "text/reply/markers.h"

namespace tidepool {
namespace {

using Speaker = Compressor::Speaker;
using Texts = std::span<const Compressor::Text>;

constexpr size_t kRemembered = 4096;  // conversations, and sessions
// Less would save no time worth having.
constexpr int kLeastKeptTokens = 256;
// A user's message of up to this many bytes is all question.
constexpr size_t kShortMessage = 4000;

Digest name_after(const Digest& before, std::string_view text) {
  return sha256({std::as_bytes(std::span(before)), std::as_bytes(std::span(text))});
}

std::vector<Texts> turns_of(Texts conversation) {
  std::vector<Texts> turns;
  for (auto begin = conversation.begin(); begin != conversation.end();) {
    const auto end = std::ranges::find(begin, conversation.end(), Speaker::model, &Compressor::Text::speaker);
    if (end != begin) turns.emplace_back(begin, end);
    begin = end == conversation.end() ? end : end + 1;
  }
  return turns;
}

size_t bytes_of(Texts texts) {
  size_t bytes = 0;
  for (const Compressor::Text& text : texts) bytes += text.content->size();
  return bytes;
}

// The leading turns of which the cache has so much that the rest is not worth an approximate reply.
size_t count_cached(Texts conversation, std::span<const Texts> turns, std::optional<size_t> uncached_bytes) {
  if (!uncached_bytes) return 0;
  const auto is_cached = [&](Texts turn) {
    const size_t later = bytes_of(conversation.subspan(turn.data() + turn.size() - conversation.data()));
    return *uncached_bytes <= later + bytes_of(turn) / 4;
  };
  return std::ranges::partition_point(turns, is_cached) - turns.begin();
}

// For each turn, a name of the conversation up to its end. Clients respell replies, so those are left out.
std::vector<Digest> names_of(std::span<const Texts> turns, Digest name) {
  std::vector<Digest> names;
  for (const Texts turn : turns) {
    for (const auto& [speaker, content] : turn)
      name = name_after(name_after(name, speaker == Speaker::user ? "u" : "t"), *content);
    names.push_back(name = name_after(name, ""));
  }
  return names;
}

const std::string* last_users_text(Texts texts) {
  const auto found =
      std::find_if(texts.rbegin(), texts.rend(), [](const auto& text) { return text.speaker == Speaker::user; });
  return found != texts.rend() ? found->content : nullptr;
}

std::string_view question_in(std::string_view message, size_t known_bytes) {
  if (message.size() <= kShortMessage && known_bytes == 0) return message;
  return known_bytes > 0 ? message.substr(message.size() - std::min(known_bytes, message.size()))
                         : closing_question(message);
}

std::string question_of(Texts conversation, size_t known_bytes) {
  const std::string* message = last_users_text(conversation);
  if (message == nullptr) return {};
  const std::string_view closing = question_in(*message, known_bytes);
  const bool asks = known_bytes > 0 || closing.size() == message->size() || has_question_mark(closing);
  const std::string_view opening = asks ? "" : opening_question(*message);
  const std::string_view question = opening.empty() ? closing : opening;
  return std::string(after_blanks(question));
}

std::vector<std::string_view> passages_before(std::string_view text, size_t question_bytes) {
  return cut_passages(text.substr(0, text.size() - question_bytes));
}

}  // namespace

Compressor::Compressor(CompressionSettings settings, const ScorerPlan& plan, ScorerLender lend_scorer,
                       int context_length)
    : settings_(std::move(settings)),
      tokenizer_(Checkpoint::open(plan.model)),
      lend_scorer_(std::move(lend_scorer)),
      context_length_(context_length),
      conversations_(kRemembered),
      sessions_(kRemembered) {}

Compressor::Compressor(CompressionSettings settings, Scorer& scorer)
    : Compressor(
          std::move(settings), scorer.plan(), [&scorer](const auto& use) { use(scorer); }, INT32_MAX) {}

Compressed Compressor::compress(std::span<const Text> conversation, const CompressionRequest& request) {
  const Compression mode = request.mode.value_or(settings_.mode);
  if (mode == Compression::off) return {};
  const Stopwatch watch;
  const std::vector<Texts> turns = turns_of(conversation);
  const std::string asked = fmt::format("{} {}", name_of(mode), request.keep_ratio.value_or(0));
  const std::vector<Digest> names = names_of(turns, name_after(name_after({}, request.salt), asked));
  if (std::ranges::none_of(turns, [&](Texts turn) { return may_shorten(turn, request); })) return {};
  const size_t whole = request.uncached_bytes ? count_cached(conversation, turns, request.uncached_bytes()) : 0;

  // The longest beginning that was a request before has its forms already.
  Forms forms;
  size_t known = turns.size();
  for (const std::lock_guard lock(mutex_); known > 0; --known) {
    if (std::optional<Forms> found = conversations_.find(names[known - 1])) {
      forms = std::move(*found);
      break;
    }
  }
  for (size_t i = known; i < turns.size(); ++i) forms.emplace_back(i, nullptr);
  const std::string question = question_of(conversation, request.question_bytes);
  for (auto& [i, form] : forms) {
    if (form || i < whole) continue;
    if (auto made = shorten(turns[i], question, i + 1 == turns.size() ? request.question_bytes : 0, request))
      form = std::make_shared<const Form>(std::move(*made));
  }
  std::erase_if(forms, [&](const auto& each) { return !each.second && each.first >= whole; });
  {
    const std::lock_guard lock(mutex_);
    conversations_.put(names.back(), forms);
  }

  Compressed total;
  for (const auto& [index, form] : forms) {
    if (index < whole) continue;
    for (size_t i = 0; i < turns[index].size(); ++i) {
      std::string& text = *turns[index][i].content;
      const size_t own = form->question_bytes[i];
      text = join_passages(passages_before(text, own), form->kept[i]) + text.substr(text.size() - own);
    }
    total.original_tokens += form->counts.original_tokens;
    total.kept_tokens += form->counts.kept_tokens;
  }
  total.seconds = watch.seconds();
  return total;
}

int Compressor::least_tokens(const CompressionRequest& request) const {
  return request.mode.value_or(settings_.mode) == Compression::always ? 0 : settings_.threshold;
}

// A token has at least a byte, so this spares most turns the tokenizer.
bool Compressor::may_shorten(Texts turn, const CompressionRequest& request) const {
  return bytes_of(turn) >= static_cast<size_t>(std::max(least_tokens(request), kLeastKeptTokens));
}

std::optional<Compressor::Form> Compressor::shorten(Texts turn, std::string_view question, size_t question_bytes,
                                                    const CompressionRequest& request) {
  if (!may_shorten(turn, request)) return {};

  // Beside the question, a text keeps its opening and its last passage, which say what it is and how it ended.
  Form form;
  std::vector<Passage> passages;
  int asking = 0;
  int tokens = 0;
  for (const auto& [speaker, content] : turn) {
    const std::string_view own = content == last_users_text(turn) ? question_in(*content, question_bytes) : "";
    const char* opened = content->data() + (speaker == Speaker::user ? opening_question(*content).size() : 0);
    const std::vector<std::string_view> pieces = passages_before(*content, own.size());
    for (const std::string_view& piece : pieces) {
      const bool kept = piece.data() <= opened || &piece == &pieces.back();
      passages.push_back({tokenizer_.encode(piece, Specials::as_text), 0, kept});
      tokens += static_cast<int>(passages.back().tokens.size());
    }
    asking += static_cast<int>(tokenizer_.encode(own, Specials::as_text).size());
    form.question_bytes.push_back(own.size());
    form.kept.emplace_back(pieces.size());
  }

  const Digest owner = name_after({}, request.salt);
  const Digest session = name_after(owner, request.session);
  const bool adapts = !request.session.empty() && !request.keep_ratio;
  SessionRatio adaptation;
  if (const std::lock_guard lock(mutex_); adapts) adaptation = sessions_.find(session).value_or(adaptation);
  const float ratio = request.keep_ratio.value_or(adaptation.adapted(keep_ratio_at(settings_, tokens + asking)));
  const int quota = std::max(kLeastKeptTokens, static_cast<int>(std::ceil(static_cast<double>(ratio) * tokens)));
  if (tokens + asking < least_tokens(request) || quota >= tokens || quota > context_length_) return {};

  lend_scorer_(
      [&](Scorer& scorer) { find_relevance(scorer, tokenizer_, owner, question, passages, request.progress); });
  adaptation.learn(keep_most_relevant(passages, quota));
  if (const std::lock_guard lock(mutex_); adapts) sessions_.put(session, adaptation);

  form.counts = {tokens + asking, asking};
  auto passage = passages.begin();
  for (std::vector<bool>& kept : form.kept) {
    for (size_t i = 0; i < kept.size(); ++i, ++passage) {
      kept[i] = passage->kept;
      form.counts.kept_tokens += passage->kept ? static_cast<int>(passage->tokens.size()) : 0;
    }
  }
  return form;
}

Compressed Compressor::compress_raw(std::string& text, const Tokenizer& target, const CompressionRequest& request) {
  if (target.encode(text, Specials::parse) != target.encode(text, Specials::as_text)) return {};
  const Text whole{Speaker::user, &text};
  return compress({&whole, 1}, request);
}

void Compressor::forget() {
  const std::lock_guard lock(mutex_);
  conversations_ = Recent<Forms>(kRemembered);
}

}  // namespace tidepool
