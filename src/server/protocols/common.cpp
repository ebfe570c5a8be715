#include "server/protocols/common.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace tidepool::server {
namespace {

constexpr size_t kMostStops = 64;
constexpr size_t kLongestStop = 1024;

// Other servers' fields that would change the result. Front ends send them all, most at a value that does nothing.
struct UnservedField {
  const char* name;
  bool (*is_idle)(const Json& value);
};

bool is_unset(const Json& value) { return value == Json(value.type()); }  // false, 0, "", [] or {}
bool is_not_positive(const Json& value) { return value.is_number() && value <= 0; }
bool is_one_or_unset(const Json& value) { return value == 1 || is_unset(value); }

constexpr std::array kUnservedFields = {UnservedField{"guided_regex", is_unset},
                                        UnservedField{"guided_choice", is_unset},
                                        UnservedField{"regex", is_unset},
                                        UnservedField{"grammar_lazy", is_unset},
                                        UnservedField{"stop_token_ids", is_unset},
                                        UnservedField{"allowed_token_ids", is_unset},
                                        UnservedField{"bad_words", is_unset},
                                        UnservedField{"min_tokens", is_unset},
                                        UnservedField{"lora", is_unset},
                                        UnservedField{"mirostat", is_unset},
                                        UnservedField{"dry_multiplier", is_unset},
                                        UnservedField{"xtc_probability", is_unset},
                                        UnservedField{"dynatemp_range", is_unset},
                                        UnservedField{"top_n_sigma", is_not_positive},
                                        UnservedField{"typical_p", is_one_or_unset}};

void refuse_unserved(const Field& body) {
  for (const auto& [name, is_idle] : kUnservedFields) {
    if (body[name].present() && !is_idle(body[name].json())) body[name].refuse("is not supported; leave it out");
  }
  for (const char* name : {"regex", "choice", "json_object", "structural_tag"}) {
    if (const Field form = body["structured_outputs"][name]; form.present() && !is_unset(form.json()))
      form.refuse("is not supported; send a schema or a grammar");
  }
}

// To llama-server, -1 and -2 mean that there is no cap.
std::optional<int> read_cap(const Field& body) {
  for (const std::string_view name : {"n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens"}) {
    if (const std::optional<int> cap = body[name].integer(name == "n_predict" ? -2 : -1, INT32_MAX); cap >= 0)
      return cap;
  }
  return {};
}

std::optional<int> read_penalty_window(const Field& body) {
  const std::optional<int> window = (body["rep_window"] | body["repeat_last_n"]).integer(-1, kMaxEditsPerRow);
  return window == -1 ? kMaxEditsPerRow : window;
}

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
  refuse_unserved(body);
  service::Query query{
      .max_tokens = read_cap(body),
      .sampling = {.temperature = body["temperature"].number(0, 100),
                   .top_k = body["top_k"].integer(-1, INT32_MAX),
                   .top_p = body["top_p"].number(0, 1),
                   .min_p = body["min_p"].number(0, 1),
                   .repetition_penalty =
                       (body["repetition_penalty"] | body["repeat_penalty"] | body["rep_pen"]).number(0.01F, 100),
                   .presence_penalty = body["presence_penalty"].number(-100, 100).value_or(defaults.presence_penalty),
                   .frequency_penalty =
                       body["frequency_penalty"].number(-100, 100).value_or(defaults.frequency_penalty),
                   .penalty_window = read_penalty_window(body).value_or(defaults.penalty_window)},
      .seed = body["seed"].bits(),
      .ignore_eos = body["ignore_eos"].flag().value_or(false),
      .cache_salt = body["cache_salt"].text_or(""),
      .read_cache = body["cache_prompt"].flag().value_or(true)};
  if (query.sampling.top_k == -1) query.sampling.top_k = 0;
  const Field grammar = body["grammar"] | body["guided_grammar"] | body["structured_outputs"]["grammar"] | body["ebnf"];
  if (!grammar.text_or("").empty()) query.grammar = grammar.text();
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

std::optional<std::string> read_schema(const Field& body, const Field& format, const Field& schema) {
  const Field own = body["json_schema"] | body["guided_json"] | body["structured_outputs"]["json"];
  std::optional<std::string> result = own.object_text();
  if (format["type"] == "json_schema") {
    if (result && own.json() != schema.json()) own.refuse("differs from the format's schema; send one of them");
    result = schema.required().object_text();
  } else if (format["type"] == "json_object") {
    if (!result) result = schema.object_text().value_or(R"({"type": "object", "additionalProperties": true})");
  } else if (format.present() && format["type"] != "text") {
    format["type"].refuse("must be text, json_object or json_schema");
  }
  return result;
}

void read_effort(const Field& effort, service::Thinking& thinking) {
  if (!effort.present()) return;
  if (effort == "none") {
    thinking.enabled = false;
    return;
  }
  const std::string name = effort == "minimal" ? "low" : effort == "xhigh" ? "x-high" : effort.text();
  const auto* tier = std::ranges::find(service::kEffortNames, name);
  thinking.effort = tier == service::kEffortNames.end()
                        ? service::Effort::high
                        : static_cast<service::Effort>(tier - service::kEffortNames.begin());
}

// Clients mix the protocols' spellings, so all are read everywhere.
void read_thinking(const Field& body, service::Chat& chat) {
  service::Thinking& thinking = chat.thinking;
  read_effort(body["reasoning_effort"] | body["reasoning"]["effort"] | body["output_config"]["effort"], thinking);
  if (const Field type = body["thinking"]["type"]; type.present()) thinking.enabled = type.text() != "disabled";
  thinking.budget_tokens = body["thinking"]["budget_tokens"].integer(0, INT32_MAX);
  thinking.reserve_tokens = body["thinking"]["reply_budget"].integer(0, 1 << 24);
  if (thinking.budget_tokens) thinking.budget_tokens = std::min(*thinking.budget_tokens, 1 << 24);
  const Field variables = body["chat_template_kwargs"];
  if (variables["thinking"].is_flag()) thinking.enabled = variables["thinking"].flag();
  if (const std::optional<bool> enabled = variables["enable_thinking"].flag()) thinking.enabled = enabled;
  if (variables["tools"].present()) variables["tools"].refuse("cannot be set here; send tools beside the messages");
  chat.template_variables = variables.object_text().value_or("");
}

int64_t unix_time() { return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now()); }

}  // namespace tidepool::server
