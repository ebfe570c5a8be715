#include "text/schema/masker.h"

#include <algorithm>

namespace tidepool::schema {
namespace {

constexpr size_t kMostTokenSets = 256;
// Each costs some thousand steps. More come only from alternatives that differ in nothing written so far.
constexpr int kMostTextThreads = 64;
constexpr int kTrieNodesPerMove = 4;

void add_tokens(std::span<uint32_t> to, const TokenSet& set) {
  for (size_t i = 0; i < set.size(); ++i) to[i] |= set[i];
}

void add_passing(Matcher::Trial& trial, const TokenTrie& trie, std::span<uint32_t> allowed) {
  trie.walk([&](size_t depth, int byte) { return trial.step(depth, byte); },
            [&](size_t, Token token) { add_token(allowed, token); });
}

// A token without these neither begins nor finishes the closing mark, and is read as it stands.
std::string special_bytes(const Quoting& quoting) {
  std::string bytes(quoting.banned);
  bytes += {quoting.close.front(), quoting.close.back()};
  if (quoting.own_lines) bytes += '\n';
  if (quoting.quotable) bytes += kAfterClose;
  if (quoting.escapes) bytes += '\\';
  for (char control = 0; quoting.escapes && control < ' '; ++control) bytes += control;
  return bytes;
}

}  // namespace

void Masker::prepare(const Quoting& quoting) const { vocabulary_.slices(special_bytes(quoting), {}); }

void Masker::add_allowed(Matcher& matcher, std::span<uint32_t> allowed) {
  const std::vector<Thread> threads = matcher.threads();
  Matcher::Trial trial(matcher);
  trial.start(threads);
  if (trial.can_end()) {
    for (const Token stop : vocabulary_.stops()) add_token(allowed, stop);
  }
  std::vector<Thread> narrow;
  int text_threads = 0;
  for (const Thread& thread : threads) {
    if (thread.mode == Thread::Mode::in_part && matcher.part(thread).kind == Part::Kind::prose) {
      add_within_prose(trial, thread, matcher.part(thread).text, allowed);
    } else if (thread.quoting != nullptr && thread.owed.empty() && thread.text.reader.idle() &&
               !thread.shape->text.words) {
      if (++text_threads == 1 || (text_threads <= kMostTextThreads && !trial.spent()))
        add_within_text(trial, thread, allowed);
    } else {
      narrow.push_back(thread);
    }
  }
  if (narrow.empty()) return;
  trial.start(narrow);
  add_passing(trial, vocabulary_.all(), allowed);
}

void Masker::add_within_prose(Matcher::Trial& trial, const Thread& thread, std::string_view marker,
                              std::span<uint32_t> allowed) {
  const Vocabulary::Slices& slices =
      thread.count == 0 ? vocabulary_.slices({}, marker) : vocabulary_.slices(marker.substr(marker.size() - 1), {});
  add_tokens(allowed, slices.plain);
  trial.start({&thread, 1});
  add_passing(trial, slices.rest, allowed);
}

void Masker::add_within_text(Matcher::Trial& trial, const Thread& thread, std::span<uint32_t> allowed) {
  const TextRule& rule = thread.shape->text;
  const Quoting& quoting = *thread.quoting;
  const size_t room = rule.length.most - thread.text.length;
  const bool long_close = quoting.close.size() > 1;
  // Part of a long closing mark is good text too, so only a token with all of it needs a look.
  const bool only_marker =
      long_close && rule.automaton == nullptr && room >= vocabulary_.longest() && thread.count == 0;
  const Vocabulary::Slices& slices =
      only_marker ? vocabulary_.slices({}, quoting.close) : vocabulary_.slices(special_bytes(quoting), {});
  add_plain(trial, thread, slices, allowed);
  if (long_close || rule.automaton != nullptr || room < Vocabulary::kShort) {
    trial.start({&thread, 1});
    return add_passing(trial, slices.rest, allowed);
  }

  // Tokens such as ", and .", and )", mostly fare alike, so they are tried as one.
  std::vector<Token> doubted;
  trial.start({&thread, 1}, /*blind=*/true);
  slices.tails.walk(
      [&](size_t depth, int byte) { return trial.step(depth, byte); },
      [&](size_t depth, Token token) { trial.doubted(depth) ? doubted.push_back(token) : add_token(allowed, token); });
  trial.start({&thread, 1});
  for (const Token token : doubted) {
    if (trial.takes(vocabulary_.piece(token))) add_token(allowed, token);
  }
  add_passing(trial, slices.long_rest, allowed);
}

void Masker::add_plain(Matcher::Trial& trial, const Thread& thread, const Vocabulary::Slices& slices,
                       std::span<uint32_t> allowed) {
  const TextRule& rule = thread.shape->text;
  const size_t room = rule.length.most - thread.text.length;
  const TokenSet* plain = &slices.plain;
  if (const Automaton* automaton = rule.automaton; automaton != nullptr) {
    // Bounds that cannot matter, or that the lengths of the tokens settle, are left out, so that the set is reused.
    TextRule ahead{.automaton = automaton};
    if (!automaton->endless())
      ahead.length.least = rule.length.least - std::min<size_t>(rule.length.least, thread.text.length);
    if (automaton->farthest() > 0 && room < vocabulary_.longest() + automaton->farthest()) ahead.length.most = room;
    plain = &matching(trial, ahead, thread.text.state, slices);
  }
  if (room >= vocabulary_.longest()) return add_tokens(allowed, *plain);
  TokenSet fitting = *plain;
  for (const std::vector<Token>& too_long : std::span(slices.plain_by_length).subspan(room + 1)) {
    for (const Token token : too_long) remove_token(fitting, token);
  }
  add_tokens(allowed, fitting);
}

const TokenSet& Masker::matching(Matcher::Trial& trial, const TextRule& rule, int state,
                                 const Vocabulary::Slices& slices) {
  const std::tuple key(rule.automaton, state, rule.length.least, rule.length.most, &slices);
  if (const auto known = matching_.find(key); known != matching_.end()) return known->second;
  if (matching_.size() == kMostTokenSets) matching_.clear();
  TokenSet set(slices.plain.size());
  std::vector<TextState> path(vocabulary_.longest() + 1, {.state = state});
  int64_t nodes = 0;
  vocabulary_.all().walk(
      [&](size_t depth, int byte) {
        ++nodes;
        return rule.advance(path[depth + 1] = path[depth], byte, false);
      },
      [&](size_t, Token token) { add_token(set, token); });
  trial.spend(nodes / kTrieNodesPerMove);
  for (size_t i = 0; i < set.size(); ++i) set[i] &= slices.plain[i];
  return matching_.emplace(key, std::move(set)).first->second;
}

}  // namespace tidepool::schema
