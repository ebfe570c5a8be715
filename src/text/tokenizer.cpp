#include "text/tokenizer.h"

#include <algorithm>

#include "text/bpe.h"
#include "text/special_tokens.h"
#include "text/split_pattern.h"
#include "text/tokenizer_spec.h"
#include "text/unicode.h"

namespace tidepool {
namespace {

using LeadingSpace = TokenizerSpec::LeadingSpace;

// Model files often name only one of the tokens that end a turn or a document.
constexpr std::array kStopSpellings = {
    "<|end_of_text|>", "<|eom_id|>",        "<|eot_id|>",   "<|endoftext|>", "<|im_end|>",
    "<|fim_pad|>",     "<|repo_name|>",     "<|file_sep|>", "<eos>",         "<|tool_response>",
    "<turn|>",         "\u3008|EOS|\u3009", "</assistant>", "<end_of_turn>", "<|end|>",
};

// The parser of replies must see these, though some files call them control tokens.
constexpr std::array<std::string_view, 19> kMarkupSpellings = {
    "<think>",      "</think>",     "<|channel>", "<channel|>",  "[THINK]",      "[/THINK]",     "<tool_call>",
    "</tool_call>", "<arg_key>",    "</arg_key>", "<arg_value>", "</arg_value>", "<|tool_call>", "<tool_call|>",
    "<|\"|>",       "[TOOL_CALLS]", "[CALL_ID]",  "[ARGS]",      "<|tool_call|>"};

MarkedText repaired(const MarkedText& text) {
  const std::string_view bytes = text.text();
  MarkedText result;
  size_t done = 0;
  for (const auto [begin, end] : text.marks()) {
    result.append(repair_utf8(bytes.substr(done, begin - done)));
    result.append(repair_utf8(bytes.substr(begin, end - begin)), TextSource::user);
    done = end;
  }
  result.append(repair_utf8(bytes.substr(done)));
  return result;
}

}  // namespace

// Special tokens are cut out; each stretch between them is normalised, split into words and merged.
class Tokenizer::Pipeline {
 public:
  explicit Pipeline(TokenizerSpec spec) : spec_(std::move(spec)), bpe_(spec_), specials_(spec_.vocabulary) {
    spec_.merges = std::vector<TokenizerSpec::Merge>();  // bpe_ has them by id
    for (const std::string& pattern : spec_.split_patterns) splits_.emplace_back(pattern);
    pieces_.reserve(spec_.vocabulary.size());
    for (const TokenizerSpec::Entry& entry : spec_.vocabulary) pieces_.push_back(piece_of(entry, spec_.alphabet));
    for (const char* spelling : kStopSpellings) {
      if (const auto stop = specials_.find(spelling)) spec_.stops.push_back(*stop);
    }
    for (const std::string_view spelling : kMarkupSpellings) {
      if (const auto tag = specials_.find(spelling)) spec_.vocabulary[*tag].kind = TokenizerSpec::Kind::user_defined;
    }
  }
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  const TokenizerSpec& spec() const { return spec_; }
  std::string_view piece(Token token) const { return pieces_[token]; }

  std::vector<Token> encode(const MarkedText& text) const {
    const std::string_view bytes = text.text();
    std::vector<Token> tokens;
    size_t done = 0;
    while (const auto special = specials_.next(text, done)) {
      encode_stretch(bytes.substr(done, special->begin - done), done == 0, tokens);
      tokens.push_back(special->token);
      done = special->end;
    }
    encode_stretch(bytes.substr(done), done == 0, tokens);
    return tokens;
  }

 private:
  void encode_stretch(std::string_view stretch, bool is_first, std::vector<Token>& out) const {
    if (stretch.empty()) return;
    const std::string text = normalize(stretch, is_first);
    encode_split(std::array{std::string_view(text)}, splits_, out);
  }

  void encode_split(SplitPattern::Texts texts, std::span<const SplitPattern> patterns, std::vector<Token>& out) const {
    if (patterns.empty()) return bpe_.encode(texts, out);
    patterns.front().split(texts, [&](SplitPattern::Texts words) { encode_split(words, patterns.subspan(1), out); });
  }

  std::string normalize(std::string_view stretch, bool is_first) const {
    std::string text = spec_.nfc ? to_nfc(stretch) : std::string(stretch);
    const std::string_view space = spec_.alphabet == TokenizerSpec::Alphabet::characters ? kSpaceMark : " ";
    if (space != " ") text = replace_all(text, " ", space);
    const LeadingSpace rule = spec_.leading_space;
    const bool needs_one =
        rule == LeadingSpace::all_without_one || (rule == LeadingSpace::first_without_one && is_first);
    if (rule == LeadingSpace::all || (needs_one && !text.starts_with(space))) text.insert(0, space);
    return text;
  }

  TokenizerSpec spec_;
  Bpe bpe_;
  SpecialTokens specials_;
  std::vector<SplitPattern> splits_;
  std::vector<std::string> pieces_;
};

Tokenizer::Tokenizer(const Checkpoint& checkpoint) : Tokenizer(read_tokenizer_spec(checkpoint)) {}

Tokenizer::Tokenizer(TokenizerSpec spec) : pipeline_(std::make_shared<Pipeline>(std::move(spec))) {}

std::vector<Token> Tokenizer::encode(std::string_view text, Specials specials) const {
  MarkedText marked;
  marked.append(text, specials == Specials::as_text ? TextSource::user : TextSource::trusted);
  return encode(marked);
}

std::vector<Token> Tokenizer::encode(const MarkedText& text) const {
  return is_utf8(text.text()) ? pipeline_->encode(text) : pipeline_->encode(repaired(text));
}

std::optional<Token> Tokenizer::bos_to_add() const { return pipeline_->spec().bos_to_add; }

std::vector<Token> Tokenizer::with_bos(std::vector<Token> tokens) const {
  const std::optional<Token> bos = bos_to_add();
  if (bos && (tokens.empty() || tokens.front() != *bos)) tokens.insert(tokens.begin(), *bos);
  return tokens;
}

std::string_view Tokenizer::piece(Token token) const {
  return token >= 0 && token < size() ? pipeline_->piece(token) : std::string_view();
}

bool Tokenizer::is_control(Token token) const {
  return token >= 0 && token < size() && pipeline_->spec().vocabulary[token].kind == TokenizerSpec::Kind::control;
}

bool Tokenizer::ends_generation(Token token) const { return std::ranges::find(stops(), token) != stops().end(); }

const std::vector<Token>& Tokenizer::stops() const { return pipeline_->spec().stops; }

bool Tokenizer::adds_leading_space() const { return pipeline_->spec().leading_space != LeadingSpace::none; }

int32_t Tokenizer::size() const { return static_cast<int32_t>(pipeline_->spec().vocabulary.size()); }

}  // namespace tidepool
