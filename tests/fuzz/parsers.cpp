// libFuzzer's way into each of our parsers, chosen by --parser=NAME. run.py prepares the working folder.
// An Error or a Refusal is a right answer to bad input; anything else that is thrown is a finding.

#include <filesystem>
#include <fstream>
#include <functional>
#include <map>

#include "base/assert.h"
#include "base/log.h"
#include "kv/disk/entry_file.h"
#include "model/model.h"
#include "replies.h"
#include "server/field.h"
#include "server/routes.h"
#include "service/chat_renderer.h"
#include "text/text_stream.h"
#include "text/unicode.h"

namespace tidepool {
namespace {

using namespace service;

// Weights are never parsed, so zeros stand in for them.
constexpr size_t kWeightBytes = 256 << 10;

void write_file(const std::filesystem::path& path, std::string_view bytes, size_t zeros = 0) {
  std::ofstream(path, std::ios::binary) << bytes;
  std::filesystem::resize_file(path, bytes.size() + zeros);
}

std::pair<std::string_view, std::string_view> cut_at_nul(std::string_view input) {
  const size_t at = std::min(input.find('\0'), input.size());
  return {input.substr(0, at), input.substr(std::min(at + 1, input.size()))};
}

void use_tokenizer(const Checkpoint& checkpoint, std::string_view text) {
  const Tokenizer tokenizer(checkpoint);
  for (const Specials specials : {Specials::as_text, Specials::parse}) {
    TextStream stream(tokenizer);
    for (const Token token : tokenizer.encode(text, specials)) TIDEPOOL_ASSERT(is_utf8(stream.push(token)));
  }
}

void parse_gguf(std::string_view input) {
  write_file("fuzzed.gguf", input, kWeightBytes);
  const Checkpoint checkpoint = Checkpoint::open("fuzzed.gguf");
  read_model(checkpoint, {});
  use_tokenizer(checkpoint, "a b\n<|im_end|>");
}

void parse_safetensors(std::string_view input) {
  const auto [config, header] = cut_at_nul(input);
  const uint64_t size = header.size();
  write_file("folder/config.json", config);
  write_file("folder/model.safetensors", std::string(reinterpret_cast<const char*>(&size), sizeof size).append(header),
             kWeightBytes);
  const Checkpoint checkpoint = Checkpoint::open("folder");
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (tensor.awq != nullptr) dequantize(tensor);
  }
  read_model(checkpoint, {});
}

void parse_tokenizer(std::string_view input) {
  static const Checkpoint kFolder = Checkpoint::open("folder");
  const auto [definition, text] = cut_at_nul(input);
  write_file("folder/tokenizer.json", definition);
  use_tokenizer(kFolder, text);
}

void parse_template(std::string_view input) {
  static const auto kVariables = server::Json::parse(std::ifstream("variables.json"));
  TIDEPOOL_ASSERT(
      is_utf8(ChatTemplate(std::string(input), server::Json::object()).render_variables(kVariables).text()));
}

class FixedReplies final : public EventSource {
 public:
  explicit FixedReplies(int choices) : left_(choices * kEvents.size()) {}

  int prompt_tokens() const override { return 1; }
  void interrupt() override {}
  bool ended() const override { return left_ == 0; }
  std::optional<Event> next(std::chrono::milliseconds /*wait*/) override {
    --left_;
    return Event{static_cast<int>(left_ / kEvents.size()),
                 kEvents.rbegin()[static_cast<ptrdiff_t>(left_ % kEvents.size())]};
  }

 private:
  static inline const std::vector<decltype(Event::what)> kEvents = {
      Started{}, ReasoningText{"Hm."}, AnswerText{"Yes."}, CallStarted{"id", "f"}, CallArguments{"{}"}, Finished{}};

  size_t left_;
};

// Renders each prompt as the server would, and runs no model.
class Rehearsal final : public CompletionBackend {
 public:
  std::unique_ptr<EventSource> start_valid(Query query) override {
    count_tokens(query.prompt);
    return std::make_unique<FixedReplies>(query.choices);
  }
  int count_tokens(const Prompt& prompt) const override {
    return static_cast<int>(renderer_.render(prompt).request.prompt.size());
  }
  const std::string& model_name() const override { return name_; }
  const Plan* plan() const override { return nullptr; }

 private:
  std::string name_ = "model.gguf";
  Checkpoint checkpoint_ = Checkpoint::open(name_);
  ChatRenderer renderer_{checkpoint_, Tokenizer(checkpoint_), {}, {}};
};

class OneRequest final : public server::Exchange {
 public:
  explicit OneRequest(std::string_view body) : body_(body) {}

  const std::map<std::string, std::string>& query() const override { return query_; }
  std::string take_body() override { return std::move(body_); }
  void end_preparation() override {}
  void send(int status, std::string_view /*type*/, std::string_view body) override {
    TIDEPOOL_ASSERT(status < 500 && server::Json::accept(body));
  }
  void begin_parts(std::string_view /*type*/) override {}
  // An event has one line of data.
  void send_part(std::string_view part) override {
    TIDEPOOL_ASSERT(part.find('\n', part.find("data: ")) == part.size() - 2);
  }
  bool client_gone() override { return false; }
  std::stop_token client_left() const override { return {}; }
  void note(std::string_view /*remark*/) override {}

 private:
  std::map<std::string, std::string> query_;
  std::string body_;
};

void parse_request(std::string_view input) {
  static Rehearsal rehearsal;
  static const std::vector<server::Route> kRoutes = server::protocol_routes(rehearsal, std::chrono::seconds(5));
  if (input.empty()) return;
  OneRequest request(input.substr(1));
  kRoutes[static_cast<uint8_t>(input.front()) % kRoutes.size()].handle(request);
}

void parse_cache_file(std::string_view input) {
  write_file("entry", input);
  std::vector<std::byte> payload(64);
  const std::span<std::byte> parts[] = {payload};
  disk::read_entry("entry", {}, [&](size_t /*bytes*/) { return disk::Parts(parts); });
  disk::verify_entry("entry");
  disk::is_of_newer_version("entry");
}

void (*chosen_parser)(std::string_view) = nullptr;

}  // namespace
}  // namespace tidepool

// NOLINTBEGIN(readability-identifier-naming, readability-non-const-parameter)
extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
  using namespace tidepool;
  const std::map<std::string, decltype(chosen_parser)> parsers = {
      {"gguf", parse_gguf},           {"safetensors", parse_safetensors},
      {"tokenizer", parse_tokenizer}, {"template", parse_template},
      {"reply", parse_reply},         {"arguments", parse_arguments_of_call},
      {"request", parse_request},     {"cache", parse_cache_file}};
  for (const std::string_view word : std::span(*words, *count)) {
    if (word.starts_with("--parser=")) chosen_parser = parsers.at(std::string(word.substr(word.find('=') + 1)));
  }
  TIDEPOOL_ASSERT(chosen_parser != nullptr);
  set_log_threshold(LogLevel::error);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    tidepool::chosen_parser({data, size});
  } catch (const tidepool::Error&) {
    // as it should
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming, readability-non-const-parameter)
