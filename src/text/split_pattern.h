#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>

struct pcre2_real_code_8;

namespace tidepool {

// A regular expression that cuts text into words: each match is one, and so is each stretch between matches.
class SplitPattern {
 public:
  // In Oniguruma's dialect, as tokenizer.json has it.
  explicit SplitPattern(std::string_view pattern);

  using Texts = std::span<const std::string_view>;

  // Takes valid UTF-8. The words point into the same memory, and come in batches, since a list of all would be several
  // times as large as the text.
  void split(Texts texts, const std::function<void(Texts words)>& take) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace tidepool
