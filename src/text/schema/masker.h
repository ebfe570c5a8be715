#pragma once

#include <map>
#include <span>
#include <tuple>

#include "text/schema/matcher.h"
#include "text/schema/vocabulary.h"

namespace tidepool::schema {

// Finds the tokens with which a matcher can go on. Between values few first bytes are possible, so it tries the whole
// trie. Within a string it takes the plain tokens as a set, and tries only the rest.
class Masker {
 public:
  // The vocabulary must outlive this, and so must the shapes of the matchers.
  explicit Masker(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  // Does now what the first mask within such a string would have to.
  void prepare(const Quoting& quoting) const;
  // Adds them to `allowed`.
  void add_allowed(Matcher& matcher, std::span<uint32_t> allowed);

 private:
  void add_within_prose(Matcher::Trial& trial, const Thread& thread, std::string_view marker,
                        std::span<uint32_t> allowed);
  void add_within_text(Matcher::Trial& trial, const Thread& thread, std::span<uint32_t> allowed);
  void add_plain(Matcher::Trial& trial, const Thread& thread, const Vocabulary::Slices& slices,
                 std::span<uint32_t> allowed);
  const TokenSet& matching(Matcher::Trial& trial, const TextRule& rule, int state, const Vocabulary::Slices& slices);

  const Vocabulary& vocabulary_;
  // By automaton, state, bounds on the characters to come, and slices.
  std::map<std::tuple<const Automaton*, int, size_t, size_t, const Vocabulary::Slices*>, TokenSet> matching_;
};

}  // namespace tidepool::schema
