#include "service/template_probe.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <utility>

#include "base/error.h"

namespace tidepool::service {
namespace {

constexpr std::string_view kLagunaEnd = "</assistant>";

// What a template writes for a call to probe_call. The first that it shows decides.
struct SyntaxSign {
  std::string_view text;
  CallSyntax syntax;
};

constexpr std::array kSyntaxSigns = {
    SyntaxSign{"<function=probe_call>", CallSyntax::xml},
    SyntaxSign{"<tool_call>probe_call", CallSyntax::arg_tags},
    SyntaxSign{"call:probe_call{", CallSyntax::gemma},
    SyntaxSign{"[TOOL_CALLS]probe_call", CallSyntax::named_json},
    SyntaxSign{kMistralCalls, CallSyntax::json_list},
    SyntaxSign{kCallTags.open, CallSyntax::tagged_json},
    SyntaxSign{R"("probe_call", "parameters")", CallSyntax::bare_json},
};

// Histories that a template must show whole to be given an irregularity, in the letters of history_of().
struct TurnTrial {
  Irregularity irregularity;
  std::array<std::string_view, 4> histories;
};

constexpr std::array kTurnTrials = {
    TurnTrial{Irregularity::repeated_user, {"uu", "uauu"}},
    TurnTrial{Irregularity::repeated_assistant, {"uaau", "uactau"}},
    TurnTrial{Irregularity::repeated_result, {"ucctt"}},
    TurnTrial{Irregularity::empty_user, {"U"}},
    TurnTrial{Irregularity::empty_assistant, {"uAu"}},
    TurnTrial{Irregularity::empty_result, {"ucT"}},
    TurnTrial{Irregularity::user_after_result, {"uctu"}},
    TurnTrial{Irregularity::greeting, {"au", "sau"}},
    TurnTrial{Irregularity::no_question, {"s", "ct", "sct", "ctau"}},
    TurnTrial{Irregularity::result_without_call, {"ut", "uatau"}},
    TurnTrial{Irregularity::call_without_result, {"ucu", "ucctau"}},
};
static_assert(kTurnTrials.size() == static_cast<size_t>(Irregularity::count));

// As templates spell them, in the order of Effort.
constexpr std::array<std::string_view, kEffortNames.size()> kTemplateEfforts = {"low", "medium", "high", "xhigh",
                                                                                "max"};

// A message for each letter: system, user, assistant, a call, a tool's result. That of a capital is empty.
std::vector<Message> history_of(std::string_view letters) {
  std::vector<Message> messages;
  int calls = 0;
  int results = 0;
  for (const char letter : letters) {
    constexpr std::string_view kRoles = "suat";
    if (letter == 'c') {
      messages.push_back(
          {.role = Role::assistant, .calls = {{fmt::format("call{:05}", ++calls), "probe_call", R"({"a": 1})"}}});
      continue;
    }
    Message message{static_cast<Role>(kRoles.find(static_cast<char>(std::tolower(letter))))};
    if (std::islower(letter) != 0) message.content = fmt::format("probe_text_{}", messages.size());
    if (message.role == Role::tool) message.call_id = fmt::format("call{:05}", ++results);
    messages.push_back(std::move(message));
  }
  return messages;
}

// Each step renders with what the steps before it have found.
class TemplateProbe {
 public:
  explicit TemplateProbe(const ChatTemplate& chat_template) : template_(chat_template) {}

  TemplateTraits run() {
    find_messages();
    if (!traits_.chats) return traits_;
    find_calls();
    find_thinking();
    find_efforts();
    const TurnRules with_tools = find_turn_rules(kTools);
    traits_.turns = find_turn_rules(fewest_tools_);
    traits_.turns_with_tools = with_tools;
    return traits_;
  }

 private:
  using Tools = std::vector<Tool>;

  static inline const Tools kTools = {{"probe_tool", "", R"({"type": "object", "properties": {}})"}};

  // Empty if the template refuses the chat.
  std::optional<std::string> text_of(const Chat& chat, std::optional<bool> thinking = {}) const {
    try {
      return chat_text(template_, traits_, chat, chat.messages, Tail::open_reply, thinking).text();
    } catch (const Error&) {
      return {};
    }
  }

  bool shows(const Chat& chat, std::string_view text, std::optional<bool> thinking = {}) const {
    return text_of(chat, thinking).value_or("").find(text) != std::string::npos;
  }

  bool shows_whole(const Chat& chat) const {
    const std::optional<std::string> text = text_of(chat);
    const auto is_shown = [&](const Message& message) {
      return text->find(message.calls.empty() ? message.content : message.calls.front().name) != std::string::npos;
    };
    return text && std::ranges::all_of(chat.messages, is_shown);
  }

  void find_messages() {
    const auto chats = [&](std::string_view letters) { return shows_whole({history_of(letters), fewest_tools_}); };
    if (!chats("u") && !chats("su")) {
      traits_.needs_tool_list = true;
      if (!chats("u") && !chats("su")) fewest_tools_ = kTools;
    }
    // Mistral's older templates lose the system prompt once a tool has been called.
    const Chat called{history_of("suct"), kTools};
    traits_.shows_system = chats("su") && (!text_of(called) || shows(called, called.messages.front().content));
    traits_.chats = chats("su");
  }

  void find_calls() {
    const Chat offered{history_of("su"), kTools};
    const Chat called{history_of("suct"), kTools};
    const bool shows_tools = shows(offered, "probe_tool");
    const bool shows_calls = shows(called, "probe_call");
    const bool shows_results = shows(called, called.messages.back().content);
    if (shows(called, kLagunaEnd)) traits_.spelled_end = kLagunaEnd;
    const auto* sign =
        std::ranges::find_if(kSyntaxSigns, [&](const SyntaxSign& each) { return shows(called, each.text); });
    if (shows_calls && sign != kSyntaxSigns.end()) traits_.syntax = sign->syntax;
    // Granite 3.3 shows no calls, and names their form in a system prompt that the client's replaces.
    if (shows({history_of("u"), kTools}, kGraniteCalls)) {
      traits_.syntax = CallSyntax::granite;
      traits_.explains_calls = shows(offered, kGraniteCalls);
    }
    traits_.shows_tools = shows_tools;
    traits_.shows_calls = shows_calls;
    traits_.shows_results = shows_results;
  }

  void find_thinking() {
    const Chat asked{history_of("u"), fewest_tools_};
    traits_.thinking_switch = template_.thinking_switch();
    Chat reasoned{history_of("suct"), kTools};
    reasoned.messages[2].reasoning = "Hm.";
    const auto* think = std::ranges::find_if(kThinkTags, [&](const Tags& tags) {
      return shows(asked, tags.open, /*thinking=*/false) || shows(asked, tags.open, /*thinking=*/true) ||
             shows(reasoned, tags.open, /*thinking=*/true);
    });
    traits_.thinks = think != kThinkTags.end();
    if (traits_.thinks) traits_.think = *think;
  }

  // An effort that the template refuses becomes the nearest that it takes, the higher of two.
  void find_efforts() {
    const auto takes = [&](std::string_view effort) {
      const std::string variables = fmt::format(R"({{"reasoning_effort": "{}"}})", effort);
      return text_of({.messages = history_of("u"), .tools = fewest_tools_, .template_variables = variables},
                     /*thinking=*/true)
          .has_value();
    };
    for (int taken = 0, last = -1; taken < std::ssize(kTemplateEfforts); ++taken) {
      if (!takes(kTemplateEfforts[taken])) continue;
      const int first = last < 0 ? 0 : (last + taken + 1) / 2;
      std::fill(traits_.efforts.begin() + first, traits_.efforts.end(), kTemplateEfforts[taken]);
      last = taken;
    }
    traits_.switches_by_effort = takes("none") && !takes("probe_effort");
  }

  TurnRules find_turn_rules(const Tools& tools) const {
    TurnRules rules;
    for (const auto& [irregularity, histories] : kTurnTrials) {
      const auto passes = [&](std::string_view letters) {
        return letters.empty() || shows_whole({history_of(letters), tools});
      };
      if (std::ranges::all_of(histories, passes)) rules.allow(irregularity);
    }
    return rules;
  }

  const ChatTemplate& template_;
  TemplateTraits traits_;
  Tools fewest_tools_;  // with which it renders at all
};

}  // namespace

TemplateTraits probe_template(const ChatTemplate& chat_template) { return TemplateProbe(chat_template).run(); }

}  // namespace tidepool::service
