#include "server/protocols/common.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/printable.h"

namespace tidepool::server {
namespace {

using service::ToolChoice;

constexpr size_t kMostStops = 64;
constexpr size_t kLongestStop = 1024;
constexpr size_t kLongestToolName = 200;
constexpr std::chrono::milliseconds kWatchInterval{5};  // for a closed connection, while no token comes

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

std::string summary_of(const service::Finished& finished) {
  const Reply& reply = finished.reply;
  return fmt::format("{} prompt tokens, {} cached; {} written at {:.1f} tok/s{}", reply.prompt_tokens,
                     reply.cached_tokens, finished.written_tokens, reply.decode_tokens_per_second(),
                     reply.exact() ? "" : "; approximate");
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

Tool read_tool(const Field& tool, const Field& parameters) {
  const std::string& name = tool["name"].text();
  if (name.empty() || name.size() > kLongestToolName || name.find_first_of("\r\n<>\"\\") != std::string::npos)
    tool["name"].refuse(fmt::format("must be 1 to {} bytes on one line, without quotes or brackets", kLongestToolName));
  return {name, tool["description"].text_or(""),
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

void ReplyWriter::relay(std::vector<service::Query> queries) {
  try {
    std::vector<std::unique_ptr<service::EventSource>> sources;
    for (service::Query& query : queries) {
      query.while_starting = [this] { watch_client(); };
      sources.push_back(call_.service.start(query));
    }
    relay_events(sources, queries.front().choices);
  } catch (const ClientLeft&) {
    call_.exchange.note("the client left");
  } catch (const service::Refusal& refusal) {
    if (!streams_ || !(opened_ || belongs_in_stream(refusal))) throw;
    open();
    fail_stream(refusal);
  }
}

void ReplyWriter::relay_events(std::span<const std::unique_ptr<service::EventSource>> sources, int choices_each) {
  open();
  for (size_t i = 0; i < sources.size(); ++i) {
    while (!sources[i]->ended()) {
      watch_client();
      std::optional<service::Event> event = sources[i]->next(kWatchInterval);
      if (!event) continue;
      if (const auto* failed = std::get_if<service::Failed>(&event->what)) throw service::Refusal(failed->why);
      prompt_tokens_ = 0;
      for (const auto& source : sources) prompt_tokens_ += source->prompt_tokens();
      event->choice += static_cast<int>(i) * choices_each;
      const auto* finished = std::get_if<service::Finished>(&event->what);
      if (finished != nullptr && event->choice == 0) call_.exchange.note(summary_of(*finished));
      take(*event);
    }
  }
  const Json whole = end();
  if (!streams_) call_.answer(whole);
}

void ReplyWriter::open() {
  if (std::exchange(opened_, true)) return;
  if (streams_) call_.exchange.begin_events();
  begin();
}

// By the clock alone, since an event need not lead to any bytes.
void ReplyWriter::watch_client() {
  if (call_.exchange.client_gone()) throw ClientLeft();
  if (std::chrono::steady_clock::now() - last_sign_of_life_ < call_.heartbeat) return;
  open();
  keep_alive();
  last_sign_of_life_ = std::chrono::steady_clock::now();
}

void ReplyWriter::send(std::string_view name, const Json& data) const {
  if (streams_) call_.exchange.send_event(name, dump(data));
}

void ReplyWriter::add_figures(const Reply& reply, Json& object) const {
  object["timings"] = {
      {"queue_ms", 1000 * reply.queue_seconds},     {"prefill_ms", 1000 * reply.prefill_seconds},
      {"decode_ms", 1000 * reply.decode_seconds},   {"decode_tokens_per_sec", reply.decode_tokens_per_second()},
      {"tokens_per_step", reply.tokens_per_step()}, {"drafted_tokens", reply.drafted_tokens},
      {"accepted_tokens", reply.accepted_tokens},   {"compression_ms", 1000 * reply.compressed.seconds}};
  if (const Compressed& counts = reply.compressed; counts.any())
    object["compression"] = {{"original_tokens", counts.original_tokens}, {"kept_tokens", counts.kept_tokens}};
  const Plan* plan = call_.service.plan();
  if (plan == nullptr) return;
  object["kv"] = {{"exact", reply.exact()},
                  {"policy", name_of(plan->settings.policy)},
                  {"budget_tokens", plan->limits.kv.budget()},
                  {"partial_tokens", reply.partial_steps},
                  {"moved_tokens", reply.moved_tokens},
                  {"reused_tokens", reply.reused_tokens},
                  {"sparse_tokens", reply.sparse_tokens}};
}

int64_t unix_time() { return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now()); }

}  // namespace tidepool::server
