#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/field.h"
#include "service/query.h"

namespace tidepool::server {

inline constexpr size_t kMostTools = 2048;

// One that every syntax of calls can spell.
const std::string& read_tool_name(const Field& field);
Tool read_tool(const Field& tool, const Field& parameters);
// The name by which the model knows a tool of a namespace.
std::string flat_name(const std::string& space, const std::string& name);

// In the words of either of OpenAI's protocols. The chat has its tools.
void read_tool_choice(const Field& choice, service::Chat& chat);
void force_tool(const std::string& name, service::Chat& chat);

enum class Listing : uint8_t { at_the_head, deferred };

// As the tool's own defer_loading asks.
Listing read_listing(const Field& tool);

// The tools of a request, which its conversation may load and withdraw. A deferred tool is defined in the message that
// loads it, so that the head of the prompt, and with it the cache, stays as it was.
class ToolSet {
 public:
  // The first definition of a name stands, unless it was deferred. `place` is blamed if there are too many.
  void add(Tool tool, Listing listing, const Field& place);
  // Both return the text that tells the model.
  std::string load(const std::string& name);
  std::string withdraw(const std::string& name);

  // For when the model has no way to load those that are deferred so far.
  void list_all();
  void give_to(service::Chat& chat) const;

 private:
  struct Entry {
    Tool tool;
    bool deferred = false;
    bool withdrawn = false;
  };

  std::vector<Entry> entries_;
  std::map<std::string, size_t> places_;
  size_t loaded_bytes_ = 0;
};

}  // namespace tidepool::server
