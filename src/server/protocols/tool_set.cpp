#include "server/protocols/tool_set.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "service/messages.h"
#include "service/refusal.h"
#include "service/spellings.h"
#include "service/validation.h"

namespace tidepool::server {
namespace {

using service::ToolChoice;

// A reference of a few bytes stands for a whole definition, and a body may hold any number of them.
constexpr size_t kMostLoadedBytes = size_t{32} << 20;

std::string chosen_name(const Field& entry) {
  return flat_name(entry["namespace"].text_or(""), (entry["function"]["name"] | entry["name"]).text());
}

void read_allowed_tools(const Field& allowed, service::Chat& chat) {
  const Field mode = allowed["mode"];
  if (mode.present() && mode != "auto" && mode != "required") mode.refuse("must be auto or required");
  if (mode == "required") chat.tool_choice = ToolChoice::required;
  std::set<std::string>& names = chat.allowed_tools.emplace();
  for (const Field& entry : allowed["tools"].required().items(kMostTools)) {
    if (entry["type"] == "namespace") {
      const std::string start = flat_name(entry["name"].text(), "");
      for (const Tool& tool : chat.tools) {
        if (tool.name.starts_with(start)) names.insert(tool.name);
      }
    } else if (entry["type"] == "tool_search") {
      // A hosted search is not among the tools.
      if (std::ranges::count(chat.tools, "tool_search", &Tool::name) > 0) names.insert("tool_search");
    } else if (entry["type"] == "custom" || entry["type"].text_or("function") == "function") {
      names.insert(chosen_name(entry));
    }
  }
}

}  // namespace

const std::string& read_tool_name(const Field& field) {
  const std::string& name = field.text();
  if (const auto complaint = service::complaint_about_tool_name(name)) field.refuse(*complaint);
  return name;
}

Tool read_tool(const Field& tool, const Field& parameters) {
  return {read_tool_name(tool["name"]), tool["description"].text_or(""),
          parameters.object_text().value_or(std::string(service::kNoParameters)),
          tool["strict"].flag().value_or(false)};
}

// "functions" is where OpenAI's models find the tools that have no namespace.
std::string flat_name(const std::string& space, const std::string& name) {
  return space.empty() || space == "functions" ? name : space + (space.ends_with("__") ? "" : "__") + name;
}

void read_tool_choice(const Field& choice, service::Chat& chat) {
  if (choice == "none" || choice == "required") {
    chat.tool_choice = choice == "none" ? ToolChoice::none : ToolChoice::required;
  } else if (choice.is_object() && choice["type"] == "allowed_tools") {
    read_allowed_tools(choice["allowed_tools"] | choice, chat);
  } else if (choice.is_object()) {
    force_tool(chosen_name(choice), chat);
  } else if (choice.present() && choice != "auto") {
    choice.refuse("must be auto, none, required or a tool");
  }
}

void force_tool(const std::string& name, service::Chat& chat) {
  chat.tool_choice = ToolChoice::named;
  chat.allowed_tools = {name};
}

Listing read_listing(const Field& tool) {
  return tool["defer_loading"].flag() == true ? Listing::deferred : Listing::at_the_head;
}

void ToolSet::add(Tool tool, Listing listing, const Field& place) {
  const auto [at, is_new] = places_.emplace(tool.name, entries_.size());
  if (is_new) {
    if (entries_.size() == kMostTools) place.refuse(fmt::format("is one more than the {} tools allowed", kMostTools));
    entries_.push_back({.tool = std::move(tool), .deferred = listing == Listing::deferred});
  } else if (entries_[at->second].deferred) {
    entries_[at->second].tool = std::move(tool);
  }
}

// In the form that Claude Code tells the model to expect.
std::string ToolSet::load(const std::string& name) {
  if (!places_.contains(name)) return withdraw(name);
  Entry& entry = entries_[places_.at(name)];
  entry.withdrawn = false;
  const std::string definition = dump(service::tool_json(entry.tool)["function"]);
  if ((loaded_bytes_ += definition.size()) > kMostLoadedBytes)
    throw service::Refusal::because(
        fmt::format("the conversation loads more than {} MiB of tool definitions", kMostLoadedBytes >> 20), "tools");
  return fmt::format("<functions>\n<function>{}</function>\n</functions>", definition);
}

std::string ToolSet::withdraw(const std::string& name) {
  if (places_.contains(name)) entries_[places_.at(name)].withdrawn = true;
  return fmt::format("The tool {} is no longer available.", name);
}

void ToolSet::list_all() {
  for (Entry& entry : entries_) entry.deferred = false;
}

void ToolSet::give_to(service::Chat& chat) const {
  std::set<std::string> allowed;
  for (const Entry& entry : entries_) {
    chat.tools.push_back(entry.tool);
    if (entry.deferred) chat.deferred_tools.insert(entry.tool.name);
    if (!entry.withdrawn) allowed.insert(entry.tool.name);
  }
  if (allowed.size() < chat.tools.size()) chat.allowed_tools = std::move(allowed);
}

}  // namespace tidepool::server
