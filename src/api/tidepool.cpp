#include "tidepool/tidepool.h"

#include "cli/commands.h"
#include "cli/service_loader.h"
#include "server/protocols/common.h"

// Requests go as the bodies of the server's routes do, so that they are read and checked in one place.
namespace tidepool {
namespace {

using namespace service;

template <typename T>
server::Json or_null(const std::optional<T>& value) {
  return value ? server::Json(*value) : server::Json();
}

server::Json body_of(const GenerationOptions& options) {
  return {{"max_tokens", or_null(options.max_tokens)},
          {"temperature", or_null(options.temperature)},
          {"seed", or_null(options.seed)},
          {"stop", options.stops}};
}

Generation generate(Service& service, Prompt prompt, const GenerationOptions& options) {
  const server::Json body = body_of(options);
  Query query = server::read_openai_options(server::Field(body), service.default_sampling());
  query.prompt = std::move(prompt);
  const std::unique_ptr<EventSource> source = service.start(query);
  Generation result;
  while (!source->ended()) {
    const std::optional<Event> event = source->next(std::chrono::seconds(1));
    if (!event) continue;
    if (const auto* failed = std::get_if<Failed>(&event->what)) throw failed->why;
    if (const auto* piece = std::get_if<ReasoningText>(&event->what)) result.reasoning += piece->text;
    if (const auto* piece = std::get_if<AnswerText>(&event->what)) {
      result.text += piece->text;
      if (options.on_text && !options.on_text(piece->text)) break;
    }
    if (const auto* finished = std::get_if<Finished>(&event->what)) {
      result.complete = finished->ending == Ending::stop || finished->ending == Ending::stop_string;
      result.prompt_tokens = finished->reply.prompt_tokens;
      result.cached_tokens = finished->reply.cached_tokens;
      result.written_tokens = finished->completion_tokens;
      result.exact = finished->reply.exact();
    }
  }
  return result;
}

}  // namespace

struct LanguageModel::Loaded {
  std::unique_ptr<Service> service;
};

LanguageModel::LanguageModel(const std::string& model, const std::vector<std::string>& flags) {
  const cli::Arguments arguments = cli::arguments_of_embedder(model, flags);
  loaded_ = std::make_unique<Loaded>(Loaded{cli::load_service(arguments, cli::progress_for(arguments))});
}

LanguageModel::LanguageModel(LanguageModel&& other) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&& other) noexcept = default;
LanguageModel::~LanguageModel() = default;

Generation LanguageModel::chat(const std::vector<ChatTurn>& turns, const GenerationOptions& options) const {
  server::Json body = {{"messages", server::Json::array()}};
  for (const auto& [role, text] : turns) body["messages"].push_back({{"role", role}, {"content", text}});
  Chat chat = server::read_openai_chat(server::Field(body));
  chat.thinking.enabled = options.thinking;
  return generate(*loaded_->service, std::move(chat), options);
}

Generation LanguageModel::complete(const std::string& text, const GenerationOptions& options) const {
  return generate(*loaded_->service, RawText{text, true}, options);
}

int LanguageModel::window() const { return loaded_->service->context_length(); }

std::string_view v1::version() { return TIDEPOOL_VERSION; }

}  // namespace tidepool
