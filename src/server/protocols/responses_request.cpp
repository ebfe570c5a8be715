#include "server/protocols/responses_request.h"

#include <utility>

#include "server/protocols/common.h"
#include "server/protocols/content.h"
#include "server/protocols/tool_set.h"

namespace tidepool::server {
namespace {

using namespace service;

constexpr std::string_view kFreeText =
    R"({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})";
constexpr const char* kToolSearch = "tool_search";

class ResponsesReader {
 public:
  ResponsesReader(const Field& body, ToolOrigins& origins) : body_(body), origins_(origins) {}

  Chat read() {
    for (const char* stored : {"previous_response_id", "conversation"}) {
      if (body_[stored].present())
        body_[stored].refuse("needs stored replies, and this server keeps none; send the whole history");
    }
    if (body_["prompt"].is_object()) body_["prompt"].refuse("names a stored prompt, and this server keeps none");
    chat_.parallel_calls = body_["parallel_tool_calls"].flag().value_or(true);
    read_format(body_["text"]["format"]);
    read_thinking(body_, chat_);
    add_tools(body_["tools"]);
    chat_.messages.push_back({Role::system, body_["instructions"].text_or("")});
    const Field input = body_["input"].required();
    const std::vector<Field> items = input.is_text() ? std::vector<Field>() : input.items(kMostMessages);
    if (input.is_text()) chat_.messages.push_back({Role::user, input.text()});
    for (const Field& item : items) {
      read_item(item, &item == &items.back() ? Attachments::refuse : Attachments::replace);
      begun_ |= chat_.messages.back().role != Role::system;
    }
    tools_.give_to(chat_);
    read_tool_choice(body_["tool_choice"], chat_);
    return std::move(chat_);
  }

 private:
  void read_format(const Field& format) { chat_.answer_schema = read_schema(body_, format, format["schema"]); }

  // Tools that come before the conversation. Without a search that the client runs, nothing could load one later.
  void add_tools(const Field& tools) {
    read_tools(tools, /*space=*/"", Listing::at_the_head);
    if (!origins_.contains(kToolSearch)) tools_.list_all();
  }

  // Tools that come in its course. Returns their definitions.
  std::string load_tools(const Field& tools) {
    std::string text;
    for (const std::string& name : read_tools(tools, /*space=*/"", Listing::deferred))
      add_line(text, tools_.load(name));
    return text;
  }

  // Returns their names. Hosted tools have nobody here to run them.
  std::vector<std::string> read_tools(const Field& tools, const std::string& space, Listing listing) {
    using enum ToolOrigin::Kind;
    std::vector<std::string> names;
    for (const Field& item : tools.items(kMostTools)) {
      const Field type = item["type"];
      if (type == "namespace" && space.empty())
        std::ranges::move(read_tools(item["tools"], read_tool_name(item["name"]), listing), std::back_inserter(names));
      const bool searches = type == kToolSearch && item["execution"] == "client";
      if (!searches && type != "custom" && type != "function") continue;
      Tool tool =
          searches ? Tool{kToolSearch, item["description"].text_or(""), item["parameters"].object_text().value_or("{}")}
                   : read_tool(item, item["parameters"]);
      if (type == "custom") {
        tool.parameters = kFreeText;
        if (const Field grammar = item["format"]["definition"]; grammar.present())
          tool.description += "\nThe input follows this grammar:\n" + grammar.text();
      }
      const ToolOrigin origin{space, tool.name, searches ? search : type == "custom" ? custom : function};
      origins_[tool.name = flat_name(space, tool.name)] = origin;
      // A client's own instructions spell it in these ways.
      if (!space.empty()) {
        for (const char* joint : {".", "__"}) origins_.emplace(space + joint + origin.name, origin);
      }
      names.push_back(tool.name);
      tools_.add(std::move(tool), listing == Listing::deferred ? listing : read_listing(item), item);
    }
    return names;
  }

  // One turn of the model comes back as several items.
  Message& turn() {
    if (chat_.messages.back().role != Role::assistant) chat_.messages.push_back({Role::assistant});
    return chat_.messages.back();
  }

  void add_call(const Field& item, std::string arguments) {
    turn().calls.push_back(
        {item["call_id"].text(), flat_name(item["namespace"].text_or(""), item["name"].text()), std::move(arguments)});
  }

  void add_result(const Field& item, std::string text) {
    chat_.messages.push_back({.role = Role::tool, .content = std::move(text), .call_id = item["call_id"].text_or("")});
  }

  void read_item(const Field& item, Attachments attachments) {
    const std::string type = item["type"].text_or("message");
    if (type == "message") {
      read_message(item, attachments);
    } else if (type == "reasoning") {
      const std::string text = read_text(item["content"], Attachments::replace);
      turn().reasoning += text.empty() ? read_text(item["summary"], Attachments::replace) : text;
    } else if (type == "function_call") {
      add_call(item, item["arguments"].text_or(""));
    } else if (type == "custom_tool_call") {
      add_call(item, dump({{"input", item["input"].text()}}));
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      add_result(item, read_text(item["output"], Attachments::replace));
    } else if (type == "tool_search_call") {
      turn().calls.push_back({item["call_id"].text_or(""), kToolSearch, dump(item["arguments"].json())});
    } else if (type == "tool_search_output") {
      add_result(item, load_tools(item["tools"]));
    } else if (type == "additional_tools") {
      begun_ ? chat_.messages.push_back({Role::system, load_tools(item["tools"])}) : add_tools(item["tools"]);
    } else if (type == "agent_message") {
      chat_.messages.push_back({Role::user, text_of_agent_message(item)});
    } else if (type == "configuration_update") {
      if (item["reasoning"]["effort"].present()) chat_.thinking.enabled.reset();
      read_effort(item["reasoning"]["effort"], chat_.thinking);
      if (item["text"]["format"].present()) read_format(item["text"]["format"]);
    } else {
      read_other(item, type, attachments);
    }
  }

  void read_message(const Field& item, Attachments attachments) {
    const Field role = item["role"].required();
    if (role != "assistant") item["content"].required();
    const std::string text = read_text(item["content"], role == "user" ? attachments : Attachments::replace);
    if (role == "assistant") {
      turn().content += text;
    } else if (role == "user" || role == "system" || role == "developer") {
      chat_.messages.push_back({role == "user" ? Role::user : Role::system, text});
    } else {
      role.refuse("must be system, developer, user or assistant");
    }
  }

  // From one of Codex's agents to another. What it calls encrypted is an argument of a call, as the model wrote it.
  static std::string text_of_agent_message(const Field& item) {
    if (!item["content"].is_list()) return item["content"].text();
    std::string text;
    for (const Field& part : item["content"].items()) {
      const bool wrapped = part.is_object() && part["type"] == "encrypted_content";
      add_line(text, wrapped ? part["encrypted_content"].text() : text_of_part(part, Attachments::replace));
    }
    return text;
  }

  // Such as the calls of hosted tools, in a history that began on another server.
  void read_other(const Field& item, const std::string& type, Attachments attachments) {
    if (type == "item_reference" || type == "compaction")
      item.refuse("stands for items that another server keeps; send the items themselves");
    if (type.ends_with("_call")) return add_line(turn().content, text_of_unknown(item) + '\n');
    if (type.ends_with("_output")) return add_result(item, text_of_unknown(item));
    if (attachments == Attachments::refuse && !type.ends_with("_reminder"))
      item.refuse("is of a type that this server does not know", type);
    chat_.messages.push_back({Role::system, text_of_unknown(item)});
  }

  const Field& body_;
  ToolOrigins& origins_;
  Chat chat_;
  ToolSet tools_;
  bool begun_ = false;  // whether anyone but the system has spoken
};

}  // namespace

service::Chat read_responses_chat(const Field& body, ToolOrigins& origins) {
  return ResponsesReader(body, origins).read();
}

}  // namespace tidepool::server
