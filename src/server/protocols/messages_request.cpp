#include "server/protocols/messages_request.h"

#include <utility>

#include "server/protocols/common.h"
#include "server/protocols/content.h"
#include "server/protocols/tool_set.h"

namespace tidepool::server {
namespace {

using namespace service;

// Hosted tools have a dated type, and nobody here to run them.
bool is_hosted(const Field& tool) { return tool["type"].text_or("custom") != "custom"; }

class MessagesReader {
 public:
  Chat read(const Field& body) {
    const Field format = body["output_format"] | body["output_config"]["format"];
    chat_.answer_schema = read_schema(body, format, format["schema"]);
    read_thinking(body, chat_);
    // In this protocol a model thinks only when it is asked to.
    chat_.thinking.enabled = chat_.thinking.enabled.value_or(false);
    read_tools(body["tools"]);
    chat_.messages.push_back({Role::system, text_of(body["system"], Attachments::replace)});
    const std::vector<Field> items = body["messages"].required().items(kMostMessages);
    for (const Field& item : items)
      read_message(item, &item == &items.back() ? Attachments::refuse : Attachments::replace);
    tools_.give_to(chat_);
    read_choice(body["tool_choice"]);
    return std::move(chat_);
  }

 private:
  void read_tools(const Field& tools) {
    bool hosted_search = false;
    for (const Field& tool : tools.items(kMostTools)) {
      hosted_search |= tool["type"].text_or("").starts_with("tool_search_tool");
      if (!is_hosted(tool)) tools_.add(read_tool(tool, tool["input_schema"]), read_listing(tool), tool);
    }
    if (hosted_search) tools_.list_all();
  }

  void read_choice(const Field& choice) {
    chat_.parallel_calls = choice["disable_parallel_tool_use"].flag() != true;
    if (choice["type"] == "tool") {
      force_tool(choice["name"].text(), chat_);
    } else if (choice["type"] == "any" || choice["type"] == "none") {
      chat_.tool_choice = choice["type"] == "any" ? ToolChoice::required : ToolChoice::none;
    } else if (choice.present() && choice["type"] != "auto") {
      choice["type"].refuse("must be auto, any, none or tool");
    }
  }

  void read_message(const Field& item, Attachments attachments) {
    const Field role = item["role"].required();
    const Field content = role == "assistant" ? item["content"] : item["content"].required();
    if (role != "user" && role != "assistant" && role != "system") role.refuse("must be user, assistant or system");
    read_effort(item["output_config"]["effort"], chat_.thinking);
    if (role == "system" || !content.is_list()) {
      chat_.messages.push_back({role == "user"     ? Role::user
                                : role == "system" ? Role::system
                                                   : Role::assistant,
                                text_of(content, Attachments::replace)});
    } else if (role == "assistant") {
      read_assistant(content);
    } else {
      read_user(content, attachments);
    }
  }

  void read_assistant(const Field& content) {
    Message& message = chat_.messages.emplace_back(Message{Role::assistant});
    for (const Field& block : content.items()) {
      if (block["type"] == "thinking") {
        message.reasoning += block["thinking"].text();
      } else if (block["type"] == "tool_use") {
        message.calls.push_back(
            {block["id"].text(), block["name"].text(), block["input"].object_text().value_or("{}")});
      } else if (block["type"] != "redacted_thinking") {
        add_line(message.content, text_of_block(block, Attachments::replace));
      }
    }
  }

  // Text after a result is a reminder from the client. As a turn of its own it would look like a new question.
  void read_user(const Field& content, Attachments attachments) {
    std::vector<Message>& messages = chat_.messages;
    const size_t before = messages.size();
    for (const Field& block : content.items()) {
      if (block["type"] == "tool_result") {
        const char* mark = block["is_error"].flag() == true ? "Error: " : "";
        messages.push_back({.role = Role::tool,
                            .content = mark + text_of(block["content"], Attachments::replace),
                            .call_id = block["tool_use_id"].text()});
        continue;
      }
      const bool reminder =
          block["text"].text_or("").starts_with("<system-reminder>") || block["text"] == "Tool loaded.";
      if (messages.size() == before || (messages.back().role == Role::tool && !reminder))
        messages.push_back({Role::user});
      add_line(messages.back().content,
               text_of_block(block, messages.size() > before + 1 ? Attachments::replace : attachments));
    }
  }

  std::string text_of(const Field& content, Attachments attachments) {
    if (!content.is_list()) return read_text(content, attachments);
    std::string text;
    for (const Field& block : content.items()) add_line(text, text_of_block(block, attachments));
    return text;
  }

  std::string text_of_block(const Field& block, Attachments attachments) {
    if (block.is_text()) return block.text();
    const Field type = block["type"];
    const Field tool = block["tool"];
    if (type == "tool_reference") return tools_.load(block["tool_name"].text());
    if (type == "tool_removal" && tool["type"] == "tool_reference") return tools_.withdraw(tool["name"].text());
    if (type == "tool_addition" && tool["type"] == "tool_reference") return tools_.load(tool["name"].text());
    if (type == "tool_addition" && tool["type"] == "tool_definition" && !is_hosted(tool["definition"])) {
      const Field definition = tool["definition"];
      tools_.add(read_tool(definition, definition["input_schema"]), Listing::deferred, definition);
      return tools_.load(definition["name"].text());
    }
    return text_of_part(block, attachments);
  }

  Chat chat_;
  ToolSet tools_;
};

}  // namespace

service::Chat read_anthropic_chat(const Field& body) { return MessagesReader().read(body); }

}  // namespace tidepool::server
