#include "text/tokenizer_spec.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/printable.h"
#include "format/checkpoint.h"
#include "text/token_fields.h"

namespace tidepool {
namespace {

using nlohmann::json;
using Alphabet = TokenizerSpec::Alphabet;
using Kind = TokenizerSpec::Kind;
using LeadingSpace = TokenizerSpec::LeadingSpace;

constexpr const char* kGpt2Split = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// The pattern of Llama 3 and Qwen, which differ in what a word is made of and in how many digits stay together.
std::string word_split(std::string_view letters, std::string_view digits) {
  return fmt::format(
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{0}]+|{1}| ?[^\s{0}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
      letters, digits);
}

// That of Mistral's Tekken and of GPT-4o, in which a capital begins a word.
std::string cased_split(std::string_view after_word, std::string_view digits) {
  return fmt::format(R"([^\r\n\p{{L}}\p{{N}}]?{0}*{1}+{2}|[^\r\n\p{{L}}\p{{N}}]?{0}+{1}*{2}|{3})"
                     R"(| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                     R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", after_word, digits);
}

// Each match, with what follows it up to the next.
std::string cut_before(std::string_view pattern) { return fmt::format("(?:{0})(?:(?!{0})(?s:.))*+", pattern); }

[[noreturn]] void fail_unsupported(std::string_view part, std::string_view name) {
  fail("the tokenizer's {} '{}' is not supported; choose a model of a supported family", part, printable(name));
}

const json& array_member(const json& object, std::string_view key) {
  const json& value = member(object, key);
  if (!value.is_array()) fail_corrupt_tokenizer(fmt::format("the list '{}' is missing", key));
  return value;
}

bool flag(const json& object, std::string_view key, bool otherwise = false) {
  const json& value = member(object, key);
  return value.is_null() ? otherwise : value.get<bool>();
}

const std::string& string_of(const json& value) { return value.get_ref<const std::string&>(); }

Token checked_id(const json& id, size_t limit, std::string_view spelling) {
  if (!is_id_below(id, limit)) fail_corrupt_tokenizer(fmt::format("'{}' has no valid id", printable(spelling)));
  return id.get<Token>();
}

// One id or a list. Files write null or -1 for none.
void add_stops(TokenizerSpec& spec, const json& ids) {
  for (const json& id : ids) {
    if (is_id_below(id, INT32_MAX)) spec.stops.push_back(id.get<Token>());
  }
}

void read_merges(TokenizerSpec& spec, const json& merges) {
  spec.merges.reserve(merges.size());
  for (const json& merge : merges) {
    if (merge.is_array() && merge.size() == 2) {
      spec.merges.push_back({string_of(merge[0]) + string_of(merge[1]), string_of(merge[0]).size()});
      continue;
    }
    std::string joined = string_of(merge);
    const size_t space = joined.find(' ', 1);
    if (space == std::string::npos) fail_corrupt_tokenizer(fmt::format("the merge '{}' is no pair", printable(joined)));
    joined.erase(space, 1);
    spec.merges.push_back({std::move(joined), space});
  }
}

// GGUF

Kind gguf_kind(const json& type) {
  constexpr std::array kKinds = {Kind::unused,       Kind::normal, Kind::control, Kind::control,
                                 Kind::user_defined, Kind::unused, Kind::byte};
  if (!is_id_below(type, kKinds.size())) fail_corrupt_tokenizer("a token has an unknown type");
  return kKinds[type.get<size_t>()];
}

// GGUF does not describe the steps before merging: it names the family.
void apply_gguf_family(TokenizerSpec& spec, const std::string& name) {
  if (name == "llama-bpe" || name == "llama3" || name == "llama-v3") {
    spec.split_patterns = {word_split(R"(\p{L})", R"(\p{N}{1,3})")};
    spec.whole_words = true;
  } else if (name == "qwen2" || name == "deepseek-r1-qwen" || name == "qwen35") {
    spec.split_patterns = {word_split(name == "qwen35" ? R"(\p{L}\p{M})" : R"(\p{L})", R"(\p{N})")};
    spec.nfc = true;
  } else if (name == "smaug-bpe" || name == "dbrx") {
    spec.split_patterns = {word_split(R"(\p{L})", R"(\p{N}{1,3})")};
  } else if (name == "stablelm2") {
    spec.split_patterns = {word_split(R"(\p{L})", R"(\p{N})")};
  } else if (name == "laguna") {
    spec.split_patterns = {cut_before(R"((?:\r?\n)+(?!\r?\n))"), word_split(R"(\p{L})", R"(\p{N})")};
  } else if (name == "tekken") {
    spec.split_patterns = {cased_split("", R"(\p{N})")};
    spec.whole_words = true;
  } else if (name == "gpt-4o") {
    spec.split_patterns = {cased_split("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", R"(\p{N}{1,3})")};
  } else if (name == "smollm" || name == "refact" || name == "starcoder") {
    spec.split_patterns = {R"(\p{N})", kGpt2Split};
  } else if (name == "gpt-2" || name == "phi-2" || name == "olmo") {
    spec.split_patterns = {kGpt2Split};
  } else {
    fail_unsupported("family (tokenizer.ggml.pre)", name);
  }
}

TokenizerSpec read_gguf(const json& keys) {
  TokenizerSpec spec;
  const std::string model = string_member(keys, "tokenizer.ggml.model");
  if (model.empty()) fail("the GGUF file holds no tokenizer; convert the model again with its tokenizer files");
  const bool is_gemma4 = model == "gemma4" || string_member(keys, "tokenizer.ggml.pre") == "gemma4";
  if (model != "gpt2" && model != "llama" && !is_gemma4) fail_unsupported("model", model);

  const json& tokens = array_member(keys, "tokenizer.ggml.tokens");
  const auto per_token = [&](std::string_view key) -> const json& {
    const json& list = array_member(keys, key);
    if (list.size() != tokens.size()) {
      fail_corrupt_tokenizer(fmt::format("'{}' has {} entries for {} tokens", key, list.size(), tokens.size()));
    }
    return list;
  };
  const json& types = per_token("tokenizer.ggml.token_type");
  spec.vocabulary.reserve(tokens.size());
  for (size_t id = 0; id < tokens.size(); ++id)
    spec.vocabulary.push_back({string_of(tokens[id]), gguf_kind(types[id])});

  if (is_gemma4) {
    spec.alphabet = Alphabet::characters;
    read_merges(spec, array_member(keys, "tokenizer.ggml.merges"));
  } else if (model == "gpt2") {
    apply_gguf_family(spec, string_member(keys, "tokenizer.ggml.pre"));
    read_merges(spec, array_member(keys, "tokenizer.ggml.merges"));
  } else {
    spec.alphabet = Alphabet::characters;
    if (flag(keys, "tokenizer.ggml.add_space_prefix", true)) spec.leading_space = LeadingSpace::all;
    for (const json& score : per_token("tokenizer.ggml.scores")) {
      spec.scores.push_back(score.get<float>());
      if (std::isnan(spec.scores.back())) fail_corrupt_tokenizer("a token's score is not a number");
    }
  }

  // GGUF cannot say that Phi-3's special tokens take the blanks after them.
  if (model == "llama" && string_member(keys, "general.architecture") == "phi3") {
    for (TokenizerSpec::Entry& entry : spec.vocabulary)
      entry.eats_space_after =
          entry.is_special() && entry.spelling.starts_with("<|") && entry.spelling != "<|endoftext|>";
  }

  const bool is_llama = model == "llama" || spec.whole_words;
  if (is_gemma4 || flag(keys, "tokenizer.ggml.add_bos_token", is_llama)) {
    spec.bos_to_add = checked_id(member(keys, "tokenizer.ggml.bos_token_id"), tokens.size(), "BOS");
  }
  for (const char* name : {"eos", "eot", "eom"}) {
    add_stops(spec, member(keys, fmt::format("tokenizer.ggml.{}_token_id", name)));
  }
  return spec;
}

// tokenizer.json

// The steps of a component, such as the normalizer, which is absent, one step or a Sequence of them.
std::vector<const json*> steps_of(const json& component, std::string_view list_key) {
  std::vector<const json*> steps;
  if (member(component, "type") == "Sequence") {
    for (const json& step : array_member(component, list_key)) steps.push_back(&step);
  } else if (!component.is_null()) {
    steps.push_back(&component);
  }
  return steps;
}

// Returns whether the step turns spaces into U+2581.
bool read_normalizer(TokenizerSpec& spec, const json& step) {
  const std::string type = string_member(step, "type");
  if (type == "NFC") {
    spec.nfc = true;
  } else if (type == "Prepend" && string_member(step, "prepend") == kSpaceMark) {
    spec.leading_space = LeadingSpace::all;
  } else if (type != "Replace" || member(member(step, "pattern"), "String") != " " ||
             string_member(step, "content") != kSpaceMark) {
    fail_unsupported("normalizer", type);
  }
  return type == "Replace";
}

void read_metaspace(TokenizerSpec& spec, const json& step) {
  const std::string scheme = string_member(step, "prepend_scheme");
  if (scheme != "never" && flag(step, "add_prefix_space", true) && spec.leading_space == LeadingSpace::none) {
    spec.leading_space = scheme == "first" ? LeadingSpace::first_without_one : LeadingSpace::all_without_one;
  }
  if (flag(step, "split", true)) spec.split_patterns.push_back(fmt::format("{0}[^{0}]*", kSpaceMark));
}

void read_pipeline(TokenizerSpec& spec, const json& file) {
  bool marks_spaces = false;
  bool maps_bytes = false;
  for (const json* step : steps_of(member(file, "normalizer"), "normalizers")) {
    marks_spaces |= read_normalizer(spec, *step);
  }
  for (const json* step : steps_of(member(file, "pre_tokenizer"), "pretokenizers")) {
    const std::string type = string_member(*step, "type");
    const json& regex = member(member(*step, "pattern"), "Regex");
    const bool is_first = spec.split_patterns.empty();
    if (maps_bytes) fail_unsupported("step after ByteLevel", type);
    // Some files say that what lies between matches is removed. Their patterns leave nothing there.
    const bool keeps_matches = member(*step, "behavior") == (flag(*step, "invert") ? "Removed" : "Isolated");
    if (type == "Split" && regex.is_string() && keeps_matches) {
      spec.split_patterns.push_back(string_of(regex));
    } else if (type == "Split" && regex.is_string() && member(*step, "behavior") == "MergedWithNext" &&
               !flag(*step, "invert")) {
      spec.split_patterns.push_back(cut_before(string_of(regex)));
    } else if (type == "Split" && marks_spaces && member(member(*step, "pattern"), "String") == " ") {
      continue;  // Gemma's, which finds no spaces left
    } else if (type == "Digits") {
      spec.split_patterns.emplace_back(flag(*step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "ByteLevel" && (is_first || !flag(*step, "add_prefix_space"))) {
      maps_bytes = true;
      if (flag(*step, "add_prefix_space")) spec.leading_space = LeadingSpace::all_without_one;
      if (flag(*step, "use_regex", true)) spec.split_patterns.emplace_back(kGpt2Split);
    } else if (type == "Metaspace" && is_first && string_member(*step, "replacement") == kSpaceMark) {
      marks_spaces = true;
      read_metaspace(spec, *step);
    } else {
      fail_unsupported("pre-tokenizer", type);
    }
  }
  if (maps_bytes == marks_spaces || (marks_spaces && !flag(member(file, "model"), "byte_fallback"))) {
    fail_unsupported("model", "BPE with neither byte-level input nor byte fallback");
  }
  spec.alphabet = maps_bytes ? Alphabet::bytes : Alphabet::characters;
}

void read_vocabulary(TokenizerSpec& spec, const json& listed, const json& added) {
  if (!listed.is_object()) fail_corrupt_tokenizer("the vocabulary is missing");
  const size_t limit = 2 * (listed.size() + added.size()) + 65536;  // ids may leave gaps
  const auto put = [&](const json& id, TokenizerSpec::Entry entry) {
    const size_t index = checked_id(id, limit, entry.spelling);
    if (index >= spec.vocabulary.size()) spec.vocabulary.resize(index + 1);
    spec.vocabulary[index] = std::move(entry);
  };
  for (const auto& [spelling, id] : listed.get_ref<const json::object_t&>()) {
    const bool is_byte = spec.alphabet == Alphabet::characters && spelling.size() == 6 && spelling.starts_with("<0x") &&
                         spelling.ends_with('>');
    put(id, {spelling, is_byte ? Kind::byte : Kind::normal});
  }
  for (const json& token : added) {
    if (flag(token, "single_word")) fail_unsupported("single-word token", string_member(token, "content"));
    put(member(token, "id"),
        {string_member(token, "content"), flag(token, "special") ? Kind::control : Kind::user_defined,
         flag(token, "lstrip"), flag(token, "rstrip")});
  }
}

std::optional<Token> find_token(const TokenizerSpec& spec, const json& spelling) {
  if (!spelling.is_string()) return std::nullopt;
  const auto found = std::ranges::find(spec.vocabulary, string_of(spelling), &TokenizerSpec::Entry::spelling);
  if (found == spec.vocabulary.end()) return std::nullopt;
  return static_cast<Token>(found - spec.vocabulary.begin());
}

std::optional<Token> read_bos(const TokenizerSpec& spec, const json& file, const json& config) {
  if (!flag(config, "add_bos_token", true)) return std::nullopt;
  for (const json* step : steps_of(member(file, "post_processor"), "processors")) {
    const json& sequence = member(*step, "single");
    if (!sequence.is_array() || sequence.empty()) continue;
    if (const auto bos = find_token(spec, member(member(sequence[0], "SpecialToken"), "id"))) return bos;
  }
  return flag(config, "add_bos_token") ? find_token(spec, configured_token(config, "bos")) : std::nullopt;
}

TokenizerSpec read_huggingface(const Checkpoint& checkpoint) {
  const json file = checkpoint.sidecar_json("tokenizer.json");
  if (file.is_null()) {
    fail("{} has no tokenizer.json; copy it from the model's repository", printable_path(checkpoint.path()));
  }
  const json& model = member(file, "model");
  if (const std::string type = string_member(model, "type"); !type.empty() && type != "BPE") {
    fail_unsupported("model", type);
  }
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!string_member(model, affix).empty()) fail_unsupported("setting", affix);
  }

  TokenizerSpec spec;
  read_pipeline(spec, file);
  read_vocabulary(spec, member(model, "vocab"), member(file, "added_tokens"));
  read_merges(spec, array_member(model, "merges"));
  spec.whole_words = flag(model, "ignore_merges");

  const json config = checkpoint.sidecar_json("tokenizer_config.json");
  spec.bos_to_add = read_bos(spec, file, config);
  if (const auto eos = find_token(spec, configured_token(config, "eos"))) spec.stops.push_back(*eos);
  add_stops(spec, member(checkpoint.metadata(), "eos_token_id"));
  add_stops(spec, member(checkpoint.sidecar_json("generation_config.json"), "eos_token_id"));
  return spec;
}

}  // namespace

TokenizerSpec read_tokenizer_spec(const Checkpoint& checkpoint) {
  try {
    const bool is_gguf = checkpoint.layout() == Checkpoint::Layout::gguf;
    return is_gguf ? read_gguf(checkpoint.metadata()) : read_huggingface(checkpoint);
  } catch (const json::exception&) {
    fail_corrupt_tokenizer("an entry has the wrong type");
  }
}

void fail_corrupt_tokenizer(std::string_view cause) {
  fail("the model's tokenizer is corrupt: {}; download or convert the model again", cause);
}

}  // namespace tidepool
