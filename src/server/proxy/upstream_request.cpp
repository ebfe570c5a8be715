#include "server/proxy/upstream_request.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/json_members.h"
#include "service/messages.h"

namespace tidepool::server {
namespace {

using namespace service;

template <typename T>
void put(Json& object, const char* key, const std::optional<T>& value) {
  if (!value) return;
  // By way of text, so that 0.7 does not become 0.699999988.
  object[key] = Json::parse(fmt::format("{}", *value));
}

void add_tools(const Chat& chat, Json& body) {
  // Few servers know allowed_tools, so the others are left out.
  const std::vector<Tool> tools = chat.tool_choice == ToolChoice::named ? chat.tools : callable_tools(chat);
  for (const Tool& tool : tools) {
    Json& entry = list_member(body, "tools").emplace_back(tool_json(tool));
    if (tool.strict) entry["function"]["strict"] = true;
  }
  if (tools.empty()) return;
  if (!chat.parallel_calls) body["parallel_tool_calls"] = false;
  if (chat.tool_choice == ToolChoice::none) body["tool_choice"] = "none";
  if (chat.tool_choice == ToolChoice::required) body["tool_choice"] = "required";
  if (chat.tool_choice == ToolChoice::named)
    body["tool_choice"] = {{"type", "function"}, {"function", {{"name", *chat.allowed_tools->begin()}}}};
}

void add_chat(const Chat& chat, Json& body) {
  body["messages"] = Json::array();
  for (const Message& message : tidy(chat.messages)) body["messages"].push_back(message_json(message));
  add_tools(chat, body);
  const Thinking& thinking = chat.thinking;
  if (!chat.template_variables.empty()) body["chat_template_kwargs"] = Json::parse(chat.template_variables);
  if (thinking.enabled) object_member(body, "chat_template_kwargs")["enable_thinking"] = *thinking.enabled;
  if (thinking.effort)
    body["reasoning_effort"] = kEffortNames[static_cast<size_t>(std::min(*thinking.effort, Effort::high))];
  if (thinking.budget_tokens) body["thinking"] = {{"type", "enabled"}, {"budget_tokens", *thinking.budget_tokens}};
}

void add_sampling(const Sampling& sampling, Json& body) {
  const auto unless_zero = [](float value) { return value != 0 ? std::optional(value) : std::nullopt; };
  put(body, "temperature", sampling.temperature);
  put(body, "top_k", sampling.top_k);
  put(body, "top_p", sampling.top_p);
  put(body, "min_p", sampling.min_p);
  put(body, "repetition_penalty", sampling.repetition_penalty);
  put(body, "presence_penalty", unless_zero(sampling.presence_penalty));
  put(body, "frequency_penalty", unless_zero(sampling.frequency_penalty));
  for (const auto& [token, bias] : sampling.logit_bias) object_member(body, "logit_bias")[std::to_string(token)] = bias;
}

}  // namespace

Json upstream_request(const Query& query, const Sampling& sampling, const std::string& model) {
  Json body = {{"model", model}, {"stream", true}, {"stream_options", {{"include_usage", true}}}};
  if (const auto* chat = std::get_if<Chat>(&query.prompt)) add_chat(*chat, body);
  if (const auto* raw = std::get_if<RawText>(&query.prompt)) body["prompt"] = raw->text;
  if (const auto* tokens = std::get_if<std::vector<Token>>(&query.prompt)) body["prompt"] = *tokens;
  add_sampling(sampling, body);
  put(body, "max_tokens", query.max_tokens);
  if (query.seed) body["seed"] = static_cast<int64_t>(*query.seed);
  if (query.choices > 1) body["n"] = query.choices;
  if (!query.stops.empty()) body["stop"] = query.stops;
  if (query.schema)
    body["response_format"] = {{"type", "json_schema"},
                               {"json_schema", {{"name", "answer"}, {"schema", Json::parse(*query.schema)}}}};
  if (query.grammar) body["grammar"] = *query.grammar;
  if (query.ignore_eos) body["ignore_eos"] = true;
  if (!query.cache_salt.empty()) body["cache_salt"] = query.cache_salt;
  if (!query.read_cache) body["cache_prompt"] = false;
  if (query.exact_prefill) body["exact_prefill"] = true;
  return body;
}

}  // namespace tidepool::server
