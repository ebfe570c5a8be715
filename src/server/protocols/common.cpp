#include "server/protocols/common.h"

#include <algorithm>
#include <charconv>

#include "base/printable.h"
#include "text/reply/call_reader.h"

namespace tidepool::server {
namespace {

using service::ToolChoice;

constexpr size_t kMostStops = 64;
constexpr size_t kLongestStop = 1024;
constexpr size_t kLongestToolName = 200;

void read_logit_bias(const Field& biases, Sampling& sampling) {
  for (const std::string& key : biases.keys()) {
    Token token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size()) biases.refuse("must have token ids for its keys");
    sampling.logit_bias[token] = biases[key].number(-100, 100).value_or(0);
  }
}

// Lucebox's clients also send the session in a literal extra_body, and other servers take a number for it.
void read_prefill(const Field& body, service::Query& query) {
  query.exact_only = query.exact_prefill = body["exact_prefill"].flag().value_or(false);
  if (query.exact_prefill) query.compression = Compression::off;
  if (const Field mode = body["prefill_compression"]; mode.present()) {
    const auto* name = std::ranges::find(kCompressionNames, mode.text());
    if (name == kCompressionNames.end()) mode.refuse("must be off, auto or always");
    query.compression = static_cast<Compression>(name - kCompressionNames.begin());
  }
  query.keep_ratio = body["prefill_keep_ratio"].number(CompressionSettings::kLeastKeepRatio, 1);
  const Field extra = body["extra_body"];
  const Field session = extra.is_object() ? body["session_id"] | extra["session_id"] : body["session_id"];
  if (session.is_text()) query.session = session.text();
}

}  // namespace

service::Query read_query(const Field& body, const Sampling& defaults) {
  service::Query query{
      .max_tokens =
          (body["max_completion_tokens"] | body["max_output_tokens"] | body["max_tokens"]).integer(0, INT32_MAX),
      .sampling = {.temperature = body["temperature"].number(0, 100),
                   .top_k = body["top_k"].integer(-1, INT32_MAX),
                   .top_p = body["top_p"].number(0, 1),
                   .min_p = body["min_p"].number(0, 1),
                   .repetition_penalty =
                       (body["repetition_penalty"] | body["repeat_penalty"] | body["rep_pen"]).number(0.01F, 100),
                   .presence_penalty = body["presence_penalty"].number(-100, 100).value_or(defaults.presence_penalty),
                   .frequency_penalty =
                       body["frequency_penalty"].number(-100, 100).value_or(defaults.frequency_penalty),
                   .penalty_window = body["rep_window"].integer(0, kMaxEditsPerRow).value_or(defaults.penalty_window)},
      .seed = body["seed"].bits(),
      .cache_salt = body["cache_salt"].text_or(""),
      .read_cache = body["cache_prompt"].flag().value_or(true)};
  if (query.sampling.top_k == -1) query.sampling.top_k = 0;
  read_logit_bias(body["logit_bias"], query.sampling);
  read_prefill(body, query);
  if (body["model"].is_text()) query.model = body["model"].text();
  return query;
}

std::vector<std::string> read_stops(const Field& stops) {
  std::vector<std::string> result;
  for (const Field& stop : stops.is_text() ? std::vector{stops} : stops.items(kMostStops)) {
    result.push_back(stop.text());
    if (result.back().size() > kLongestStop) stop.refuse(fmt::format("may have at most {} bytes", kLongestStop));
  }
  return result;
}

std::optional<std::string> read_format(const Field& format, const Field& schema) {
  if (!format.present() || format["type"] == "text") return {};
  if (format["type"] == "json_schema") return schema.required().object_text();
  if (format["type"] != "json_object") format["type"].refuse("must be text, json_object or json_schema");
  return schema.object_text().value_or(R"({"type": "object", "additionalProperties": true})");
}

const std::string& read_tool_name(const Field& field) {
  const std::string& name = field.text();
  if (name.empty() || name.size() > kLongestToolName || name_size(name) != name.size())
    field.refuse(fmt::format("must be 1 to {} bytes of letters, digits and _-.:/", kLongestToolName));
  return name;
}

Tool read_tool(const Field& tool, const Field& parameters) {
  return {read_tool_name(tool["name"]), tool["description"].text_or(""),
          parameters.object_text().value_or(R"({"type": "object", "properties": {}})"),
          tool["strict"].flag().value_or(false)};
}

void read_tool_choice(const Field& choice, const Field& name, service::Chat& chat) {
  if (choice == "none" || choice == "required") {
    chat.tool_choice = choice == "none" ? ToolChoice::none : ToolChoice::required;
  } else if (choice.is_object()) {
    chat.tool_choice = ToolChoice::named;
    chat.named_tool = name.text();
  } else if (choice.present() && choice != "auto") {
    choice.refuse("must be auto, none, required or a tool");
  }
}

// Clients mix the protocols' spellings, so all are read everywhere.
void read_thinking(const Field& body, service::Chat& chat) {
  service::Thinking& thinking = chat.thinking;
  const Field effort = body["reasoning_effort"] | body["reasoning"]["effort"] | body["output_config"]["effort"];
  if (effort == "none") {
    thinking.enabled = false;
  } else if (effort.present()) {
    const std::string name = effort == "minimal" ? "low" : effort == "xhigh" ? "x-high" : effort.text();
    const auto* tier = std::ranges::find(service::kEffortNames, name);
    thinking.effort = tier == service::kEffortNames.end()
                          ? service::Effort::high
                          : static_cast<service::Effort>(tier - service::kEffortNames.begin());
  }
  if (const Field type = body["thinking"]["type"]; type.present()) thinking.enabled = type.text() != "disabled";
  thinking.budget_tokens = body["thinking"]["budget_tokens"].integer(0, INT32_MAX);
  thinking.reserve_tokens = body["thinking"]["reply_budget"].integer(0, 1 << 24);
  if (thinking.budget_tokens) thinking.budget_tokens = std::min(*thinking.budget_tokens, 1 << 24);
  const Field variables = body["chat_template_kwargs"];
  if (const std::optional<bool> enabled = variables["enable_thinking"].flag()) thinking.enabled = enabled;
  if (variables["tools"].present()) variables["tools"].refuse("cannot be set here; send tools beside the messages");
  chat.template_variables = variables.object_text().value_or("");
}

std::string read_text(const Field& content, Attachments attachments) {
  if (content.is_text()) return content.text();
  if (content.present() && !content.is_list()) content.refuse("must be a string or a list of parts");
  std::string text;
  for (const Field& part : content.items()) add_part(part, attachments, text);
  return text;
}

void add_part(const Field& part, Attachments attachments, std::string& text) {
  if (!text.empty() && !text.ends_with('\n')) text += '\n';
  const std::string type = part.is_text() ? "text" : part["type"].text_or("text");
  if (type.ends_with("text") || type == "refusal") {
    text += part.is_text() ? part.text() : (part["refusal"] | part["text"]).text();
  } else if (type == "document" && part["source"]["type"] == "text") {
    text += part["source"]["data"].text();
  } else if (attachments == Attachments::refuse) {
    part.refuse(fmt::format("is of type {}, and this model reads only text", printable(type, 40)));
  } else {
    text += fmt::format("[{} omitted: this model reads only text]",
                        type.find("image") != std::string::npos ? "image" : "attachment");
  }
}

int64_t unix_time() { return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now()); }

}  // namespace tidepool::server
