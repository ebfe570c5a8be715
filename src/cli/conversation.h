#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "engine/compress/compressor.h"

namespace tidepool::cli {

// The messages of a command so far, and the requests that they make.
class Conversation {
 public:
  Conversation(const Arguments& arguments, const Checkpoint& checkpoint);

  const Tokenizer& tokenizer() const { return tokenizer_; }

  Request request_for(const std::string& message) const;
  // The same, after compression.
  Request request_for(std::string message, Compressor& compressor, CompressionRequest asked) const;

  // So that a later process, with another question or other last files, can resume from there.
  void mark_files(const std::string& text, std::span<const size_t> file_ends, Request& request) const;

  void add_turn(std::string message, std::string answer);
  void clear();

 private:
  std::vector<ChatMessage> ending_with(std::string message) const;
  Request request_for(std::span<const ChatMessage> messages) const;

  const Arguments& arguments_;
  Sampling sampling_;
  Tokenizer tokenizer_;
  ChatTemplate template_;
  std::vector<ChatMessage> messages_;
};

}  // namespace tidepool::cli
