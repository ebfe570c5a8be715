#include "text/chat_template.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "format/checkpoint.h"
#include "text/jinja/context.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"
#include "text/token_fields.h"
#include "text/unicode.h"

namespace tidepool {
namespace {

using jinja::Value;
using nlohmann::json;
using nlohmann::ordered_json;

// Templates may pass over the whole conversation many times, and some do so for every message.
size_t work_allowed(size_t input_bytes, size_t messages) {
  return (size_t{256} << 20) + input_bytes * (256 + 8 * messages);
}

// Templates build special tokens out of roles, as in '<|' + role + '|>'. A plain word can spell nothing worse.
bool is_plain_word(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return (c >= 'a' && c <= 'z') || c == '_'; });
}

// Turns JSON into a template's values, and measures it.
class Importer {
 public:
  size_t bytes() const { return bytes_; }

  void add(jinja::Variables& variables, const ordered_json& object, TextSource source) {
    TIDEPOOL_ASSERT(object.is_object());
    for (const auto& [name, value] : object.get_ref<const ordered_json::object_t&>()) {
      in_messages_ = name == "messages";
      variables[name] = convert(value, source, 0);
    }
  }

 private:
  Value text(const std::string& content, TextSource source) {
    bytes_ += content.size();
    return source == TextSource::user ? MarkedText::from_user(repair_utf8(content)) : MarkedText(repair_utf8(content));
  }

  Value convert(const ordered_json& value, TextSource source, int depth) {
    constexpr int kDeepest = jinja::kDeepestValue / 2;
    if (depth > kDeepest) fail("the conversation is nested more than {} deep; send flatter data", kDeepest);
    bytes_ += jinja::kValueWork;
    if (value.is_string()) return text(value.get_ref<const std::string&>(), source);
    if (value.is_boolean()) return value.get<bool>();
    const bool is_too_large = value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX;
    if (value.is_number_integer() && !is_too_large) return value.get<int64_t>();
    if (value.is_number()) return value.get<double>();
    if (value.is_array()) {
      jinja::List list;
      for (const ordered_json& item : value) list.items.push_back(convert(item, source, depth + 1));
      return list;
    }
    if (!value.is_object()) return nullptr;
    jinja::Dict dict;
    for (const auto& [key, item] : value.get_ref<const ordered_json::object_t&>()) {
      const bool is_role = in_messages_ && depth == 1 && key == "role" && item.is_string() &&
                           is_plain_word(item.get_ref<const std::string&>());
      dict.emplace_back(text(key, source), convert(item, is_role ? TextSource::trusted : source, depth + 1));
    }
    return dict;
  }

  size_t bytes_ = 0;
  bool in_messages_ = false;
};

// tokenizer_config.json holds one template, or a list of named ones.
std::string default_template(const json& entry) {
  for (const json& choice : entry) {
    if (choice.is_string()) return choice.get<std::string>();
    if (member(choice, "name") == "default") return string_member(choice, "template");
  }
  return {};
}

}  // namespace

struct ChatTemplate::Contents {
  Contents(const std::string& source, jinja::Variables model_variables) : constants(std::move(model_variables)) {
    // As transformers passes them.
    constants.insert({{"tools", nullptr}, {"documents", nullptr}, {"add_generation_prompt", false}});
    if (source.empty()) problem = "the model has no chat template";
    try {
      program = jinja::parse(source);
    } catch (const Error& error) {
      problem = fmt::format("the model's chat template cannot be read: {}", error.what());
    }
  }

  jinja::Variables constants;
  jinja::Block program;
  std::string problem;  // why there is no program
};

ChatTemplate::ChatTemplate(const Checkpoint& checkpoint, const std::optional<std::string>& other_source) {
  std::string source;
  std::optional<std::string> unreadable;
  jinja::Variables constants;
  const auto define = [&](const char* name, const json& spelling) {
    if (!spelling.is_string()) return;
    constants[fmt::format("{}_token", name)] = jinja::make_text(repair_utf8(spelling.get<std::string>()));
  };
  if (checkpoint.layout() == Checkpoint::Layout::gguf) {
    const json& keys = checkpoint.metadata();
    const json& tokens = member(keys, "tokenizer.ggml.tokens");
    for (const auto& [name, key] : {std::pair("bos", "bos"), {"eos", "eos"}, {"unk", "unknown"}, {"pad", "padding"}}) {
      const json& id = member(keys, fmt::format("tokenizer.ggml.{}_token_id", key));
      if (tokens.is_array() && is_id_below(id, tokens.size())) define(name, tokens[id.get<size_t>()]);
    }
    source = string_member(keys, "tokenizer.chat_template");
  } else {
    const json config = checkpoint.sidecar_json("tokenizer_config.json");
    for (const char* name : {"bos", "eos", "unk", "pad"}) define(name, configured_token(config, name));
    try {
      source = checkpoint.sidecar_text("chat_template.jinja");
      if (source.empty()) source = default_template(member(config, "chat_template"));
      if (source.empty()) source = string_member(checkpoint.sidecar_json("chat_template.json"), "chat_template");
    } catch (const Error& error) {
      unreadable = error.what();
    }
  }
  const auto contents = std::make_shared<Contents>(other_source.value_or(source), std::move(constants));
  if (unreadable && !other_source) contents->problem = *unreadable;
  contents_ = contents;
}

ChatTemplate::ChatTemplate(const std::string& source, const ordered_json& constants) {
  jinja::Variables variables;
  Importer().add(variables, constants, TextSource::trusted);
  contents_ = std::make_shared<Contents>(source, std::move(variables));
}

MarkedText ChatTemplate::render(std::span<const ChatMessage> messages, const ChatOptions& options) const {
  ordered_json variables = {{"messages", ordered_json::array()},
                            {"add_generation_prompt", options.add_generation_prompt}};
  for (const auto& [role, content] : messages) variables["messages"].push_back({{"role", role}, {"content", content}});
  if (options.enable_thinking) variables[thinking_switch()] = *options.enable_thinking;
  return render_variables(variables);
}

const char* ChatTemplate::thinking_switch() const {
  const auto switches = [&](const char* name) {
    const ordered_json messages = ordered_json::array({{{"role", "user"}, {"content", "Hello"}}});
    const auto text_with = [&](bool on) {
      return render_variables({{"messages", messages}, {"add_generation_prompt", true}, {name, on}}).text();
    };
    try {
      return text_with(true) != text_with(false);
    } catch (const Error&) {
      return false;
    }
  };
  return !switches("enable_thinking") && switches("thinking") ? "thinking" : "enable_thinking";
}

MarkedText ChatTemplate::render_variables(const ordered_json& variables, std::string_view way_round) const {
  if (!contents_->problem.empty()) fail("{}; {}", contents_->problem, way_round);
  jinja::Variables values = contents_->constants;
  Importer importer;
  importer.add(values, variables, TextSource::user);
  const size_t messages = variables.contains("messages") ? variables["messages"].size() : 0;
  try {
    return jinja::render(contents_->program, std::move(values), work_allowed(importer.bytes(), messages));
  } catch (const Error& error) {
    fail("the model's chat template fails: {}; change the conversation or {}", error.what(), way_round);
  }
}

std::vector<Token> chat_prompt(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                               std::span<const ChatMessage> messages, const ChatOptions& options) {
  return tokenizer.with_bos(tokenizer.encode(chat_template.render(messages, options)));
}

}  // namespace tidepool
