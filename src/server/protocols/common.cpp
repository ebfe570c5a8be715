#include "server/protocols/common.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "service/ranges.h"
#include "service/spellings.h"

namespace tidepool::server {
namespace {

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

// llama-server and vLLM spell "no limit" as -1, for which the service has `unlimited`.
std::optional<int> read_limit(const Field& field, int unlimited) {
  const std::optional<int> limit = read_integer(field);
  return limit == -1 ? unlimited : limit;
}

void read_logit_bias(const Field& biases, service::SamplingParams& sampling) {
  for (const std::string& key : biases.keys()) {
    Token token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size()) biases.refuse("must have token ids for its keys");
    sampling.logit_bias[token] = read_number(biases[key]).value_or(0);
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
  query.keep_ratio = read_number(body["prefill_keep_ratio"]);
  const Field extra = body["extra_body"];
  const Field session = extra.is_object() ? body["session_id"] | extra["session_id"] : body["session_id"];
  if (session.is_text()) query.session = session.text();
}

}  // namespace

std::optional<int> read_integer(const Field& field) {
  if (!field.present()) return {};
  const double value = field.json().is_number() ? field.json().get<double>() : NAN;
  if (value != std::floor(value)) field.refuse("must be a whole number");
  return static_cast<int>(std::clamp<double>(value, INT32_MIN, INT32_MAX));
}

std::optional<float> read_number(const Field& field) {
  if (!field.present()) return {};
  if (!field.json().is_number()) field.refuse("must be a number");
  return field.json().get<float>();
}

service::Query read_query(const Field& body) {
  refuse_unserved(body);
  service::Query query{.max_tokens = read_cap(body),
                       .sampling = {.temperature = read_number(body["temperature"]),
                                    .top_k = read_limit(body["top_k"], /*unlimited=*/0),
                                    .top_p = read_number(body["top_p"]),
                                    .min_p = read_number(body["min_p"]),
                                    .repetition_penalty = read_number(body["repetition_penalty"] |
                                                                      body["repeat_penalty"] | body["rep_pen"]),
                                    .presence_penalty = read_number(body["presence_penalty"]),
                                    .frequency_penalty = read_number(body["frequency_penalty"]),
                                    .penalty_window = read_limit(body["rep_window"] | body["repeat_last_n"],
                                                                 service::kPenaltyWindowRange.high)},
                       .seed = body["seed"].bits(),
                       .ignore_eos = body["ignore_eos"].flag().value_or(false),
                       .cache_salt = body["cache_salt"].text_or(""),
                       .read_cache = body["cache_prompt"].flag().value_or(true)};
  const Field grammar = body["grammar"] | body["guided_grammar"] | body["structured_outputs"]["grammar"] | body["ebnf"];
  if (!grammar.text_or("").empty()) query.grammar = grammar.text();
  read_logit_bias(body["logit_bias"], query.sampling);
  read_prefill(body, query);
  if (body["model"].is_text()) query.model = body["model"].text();
  return query;
}

std::vector<std::string> read_stops(const Field& stops) {
  std::vector<std::string> result;
  for (const Field& stop : stops.is_text() ? std::vector{stops} : stops.items()) result.push_back(stop.text());
  return result;
}

std::optional<std::string> read_schema(const Field& body, const Field& format, const Field& schema) {
  const Field own = body["json_schema"] | body["guided_json"] | body["structured_outputs"]["json"];
  std::optional<std::string> result = own.object_text();
  if (format["type"] == "json_schema") {
    if (result && own.json() != schema.json()) own.refuse("differs from the format's schema; send one of them");
    result = schema.required().object_text();
  } else if (format["type"] == "json_object") {
    if (!result) result = schema.object_text().value_or(std::string(service::kAnyObject));
  } else if (format.present() && format["type"] != "text") {
    format["type"].refuse("must be text, json_object or json_schema");
  }
  return result;
}

void read_effort(const Field& effort, service::Thinking& thinking) {
  if (effort.present()) service::set_effort(effort.text(), thinking);
}

// Clients mix the protocols' spellings, so all are read everywhere.
void read_thinking(const Field& body, service::Chat& chat) {
  service::Thinking& thinking = chat.thinking;
  read_effort(body["reasoning_effort"] | body["reasoning"]["effort"] | body["output_config"]["effort"], thinking);
  if (const Field type = body["thinking"]["type"]; type.present()) thinking.enabled = type.text() != "disabled";
  thinking.budget_tokens = read_integer(body["thinking"]["budget_tokens"]);
  thinking.reserve_tokens = read_integer(body["thinking"]["reply_budget"]);
  if (const auto variables = body["chat_template_kwargs"].object_text())
    service::set_template_variables(*variables, chat);
}

int64_t unix_time() { return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now()); }

}  // namespace tidepool::server
