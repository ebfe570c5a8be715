#include "text/schema/vocabulary.h"

#include <algorithm>
#include <bitset>

#include "text/unicode.h"

namespace tidepool::schema {

TokenTrie::TokenTrie(std::vector<Entry> entries) {
  std::ranges::sort(entries);
  std::vector<size_t> path;  // the nodes of the last entry
  const auto leave = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) nodes_[path.back()].after = nodes_.size();
  };
  std::string_view last;
  for (const auto& [bytes, token] : entries) {
    leave(std::ranges::mismatch(bytes, last).in1 - bytes.begin());
    while (path.size() < bytes.size()) {
      const auto depth = static_cast<uint32_t>(path.size());
      path.push_back(nodes_.size());
      nodes_.push_back({0, static_cast<uint32_t>(tokens_.size()), depth, static_cast<uint8_t>(bytes[depth])});
    }
    tokens_.push_back(token);
    last = bytes;
  }
  leave(0);
  nodes_.push_back({0, static_cast<uint32_t>(tokens_.size())});
}

Vocabulary::Vocabulary(std::vector<std::string> pieces, std::vector<Token> stops)
    : pieces_(std::move(pieces)), stops_(std::move(stops)) {
  for (const Token stop : stops_) pieces_[stop].clear();
  std::vector<TokenTrie::Entry> entries;
  for (Token token = 0; token < std::ssize(pieces_); ++token) {
    if (!piece(token).empty()) entries.emplace_back(piece(token), token);
    longest_ = std::max(longest_, piece(token).size());
  }
  all_ = TokenTrie(std::move(entries));
}

const Vocabulary::Slices& Vocabulary::slices(std::string_view bytes, std::string_view marker) const {
  const std::lock_guard lock(mutex_);
  std::pair<std::string, std::string> key(bytes, marker);
  if (const auto known = slices_.find(key); known != slices_.end()) return known->second;
  return slices_.emplace(std::move(key), slice(bytes, marker)).first->second;
}

Vocabulary::Slices Vocabulary::slice(std::string_view bytes, std::string_view marker) const {
  std::bitset<256> special;
  for (const uint8_t byte : bytes) special.set(byte);
  Slices slices{TokenSet((pieces_.size() + 31) / 32), std::vector<std::vector<Token>>(longest_ + 1)};
  std::vector<TokenTrie::Entry> rest, tails, long_rest;
  for (Token token = 0; token < std::ssize(pieces_); ++token) {
    const std::string_view whole = piece(token);
    if (whole.empty()) continue;
    std::string_view tail = whole;
    size_t length = 0;
    for (; !tail.empty(); ++length) {
      if (special[static_cast<uint8_t>(tail.front())] || (!marker.empty() && tail.starts_with(marker))) break;
      const Utf8Character character = first_character(tail);
      if (character.state == Utf8Character::State::invalid) break;
      tail.remove_prefix(character.size);
    }
    if (tail.empty()) {
      add_token(slices.plain, token);
      slices.plain_by_length[length].push_back(token);
    } else {
      rest.emplace_back(whole, token);
      length + tail.size() <= kShort ? tails.emplace_back(tail, token) : long_rest.emplace_back(whole, token);
    }
  }
  slices.rest = TokenTrie(std::move(rest));
  slices.tails = TokenTrie(std::move(tails));
  slices.long_rest = TokenTrie(std::move(long_rest));
  return slices;
}

}  // namespace tidepool::schema
