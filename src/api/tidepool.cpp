#include "tidepool/tidepool.h"

#include <utility>

#include "base/printable.h"
#include "service/compat/foreign_flags.h"
#include "service/progress_bar.h"
#include "service/service.h"
#include "service/spellings.h"

namespace tidepool {
namespace {

using namespace service;

Message message_of(const ChatTurn& turn) {
  const std::optional<Role> role = role_named(turn.role);
  if (!role) fail("a turn's role cannot be '{}'; it must be {}", printable(turn.role), kRoleNames);
  return {.role = *role, .content = turn.text};
}

Generation generate(Service& service, Prompt prompt, const GenerationOptions& options) {
  Query query;
  query.prompt = std::move(prompt);
  query.max_tokens = options.max_tokens;
  query.seed = options.seed;
  query.stops = options.stops;
  query.sampling.temperature = options.temperature;
  const std::unique_ptr<EventSource> source = service.start(std::move(query));
  Generation result;
  while (!source->ended()) {
    const std::optional<Event> event = source->next(std::chrono::seconds(1));
    if (!event) continue;
    if (const auto* failed = std::get_if<Failed>(&event->what)) throw Refusal(failed->why);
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
  const Config config = compat::library_config(model, flags);
  loaded_ = std::make_unique<Loaded>(Loaded{load(config, progress_for(config))});
}

LanguageModel::LanguageModel(LanguageModel&& other) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&& other) noexcept = default;
LanguageModel::~LanguageModel() = default;

Generation LanguageModel::chat(const std::vector<ChatTurn>& turns, const GenerationOptions& options) const {
  Chat chat{.thinking = {.enabled = options.thinking}};
  for (const ChatTurn& turn : turns) chat.messages.push_back(message_of(turn));
  return generate(*loaded_->service, std::move(chat), options);
}

Generation LanguageModel::complete(const std::string& text, const GenerationOptions& options) const {
  return generate(*loaded_->service, RawText{.text = text, .plain = true}, options);
}

int LanguageModel::window() const { return loaded_->service->context_length(); }

std::string_view v1::version() { return TIDEPOOL_VERSION; }

}  // namespace tidepool
