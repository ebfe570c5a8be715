#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "device/backend.h"
#include "engine/request.h"

// Teacher forcing: a reference is made to write the reply under test, so that every token of it can be compared.
namespace tidepool::testing {

class Teacher final : public Constraint {
 public:
  explicit Teacher(std::vector<Token> reply) : reply_(std::move(reply)) {}

  bool restrict(std::span<uint32_t> allowed) override {
    std::ranges::fill(allowed, 0);
    const Token next = reply_.at(written_);
    allowed[next / 32] = 1U << next % 32;
    return true;
  }
  void accept(Token /*token*/) override { ++written_; }
  std::unique_ptr<Constraint> fork() const override { return std::make_unique<Teacher>(*this); }

 private:
  std::vector<Token> reply_;
  size_t written_ = 0;
};

// Between the distributions of two rows of logits.
inline double divergence(std::span<const float> a, std::span<const float> b) {
  const double total_a = log_sum_exp(a), total_b = log_sum_exp(b);
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::exp(a[i] - total_a) * (a[i] - total_a - b[i] + total_b);
  return sum;
}

// The places in a reply whose token the request would not have drawn from the reference's logits, even with `margin`
// added to that token's. The noise of a draw depends on the seed and the position alone.
inline std::vector<size_t> stray_tokens(const Request& asked, std::span<const Token> reply,
                                        std::vector<std::vector<float>> logits, float margin) {
  const std::unique_ptr<Device> cpu = open_device({.threads = 1});
  const auto vocabulary = static_cast<int>(logits.front().size());
  cpu->reserve({.sampled_rows = 1, .vocabulary = vocabulary});
  std::vector<Token> history = asked.prompt;
  std::vector<size_t> strays;
  for (size_t i = 0; i < reply.size(); ++i) {
    std::vector<LogitEdit> edits;
    const SampleRow row = sample_row(asked.sampling, history, asked.prompt.size(), edits);
    logits[i][reply[i]] += margin;
    Token drawn = 0;
    cpu->sample({logits[i].data(), 1, vocabulary, &row, edits.data(), &drawn});
    if (drawn != reply[i]) strays.push_back(i);
    history.push_back(reply[i]);
  }
  return strays;
}

}  // namespace tidepool::testing
