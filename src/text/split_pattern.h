#pragma once

#include <memory>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace tidepool {

// A regular expression that cuts text into words: each match is one, and so is each stretch between matches.
class SplitPattern {
 public:
  // In Oniguruma's dialect, as tokenizer.json has it.
  explicit SplitPattern(std::string_view pattern);

  // Takes valid UTF-8. The words point into the same memory.
  std::vector<std::string_view> split(const std::vector<std::string_view>& texts) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace tidepool
