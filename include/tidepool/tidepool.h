#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Tidepool for C++ programs. Whatever fails throws a std::runtime_error that says what to do about it.
#pragma GCC visibility push(default)
namespace tidepool {
inline namespace v1 {

struct ChatTurn {
  std::string role;  // system, user or assistant
  std::string text;
};

// Whatever is unset comes from the flags or the model.
struct GenerationOptions {
  std::optional<int> max_tokens;
  std::optional<float> temperature;
  std::optional<uint64_t> seed;
  std::optional<bool> thinking;
  std::vector<std::string> stops;
  // Gets the answer as it is decoded, in whole characters. Returning false ends it.
  std::function<bool(std::string_view)> on_text;
};

struct Generation {
  std::string text;
  std::string reasoning;
  bool complete = false;  // it was not cut short by max_tokens, the context length or on_text
  // These stay zero if on_text ended it.
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int written_tokens = 0;
  bool exact = false;  // every token attended to the whole input
};

// Any number of threads may use one at once, and their requests are batched.
class LanguageModel {
 public:
  // Both are as for `tidepool serve`, such as "model.gguf" and {"--kvflash", "4096", "--quiet"}.
  explicit LanguageModel(const std::string& model, const std::vector<std::string>& flags = {});
  LanguageModel(LanguageModel&& other) noexcept;
  LanguageModel& operator=(LanguageModel&& other) noexcept;
  ~LanguageModel();

  Generation chat(const std::vector<ChatTurn>& turns, const GenerationOptions& options = {}) const;
  // Continues a text, with no chat template.
  Generation complete(const std::string& text, const GenerationOptions& options = {}) const;

  int window() const;  // the context length, in tokens

 private:
  struct Loaded;

  std::unique_ptr<Loaded> loaded_;
};

std::string_view version();

}  // namespace v1
}  // namespace tidepool
#pragma GCC visibility pop
