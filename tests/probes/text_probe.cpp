// Answers a JSON list of requests on standard input with a list of results. With a path as its argument, prints that
// file as read_text_file() reads it.

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "format/checkpoint.h"
#include "text/chat_template.h"
#include "text/text_file.h"
#include "text/text_stream.h"
#include "text/tokenizer.h"

namespace tidepool {
namespace {

using Json = nlohmann::ordered_json;

std::string decode(const Tokenizer& tokenizer, const std::vector<Token>& tokens) {
  TextStream stream(tokenizer);
  std::string text;
  for (const Token token : tokens) text += stream.push(token);
  return text + stream.flush();
}

// {template, variables, constants?}
Json render(const Json& request) {
  const ChatTemplate chat_template(request.at("template").get<std::string>(),
                                   request.value("constants", Json::object()));
  return {{"text", chat_template.render_variables(request.at("variables")).text()}};
}

// {model, texts?, chats?, written?}
Json use_model(const Json& request) {
  const Checkpoint checkpoint = Checkpoint::open(request.at("model").get<std::string>());
  const Tokenizer tokenizer(checkpoint);
  Json result = {{"size", tokenizer.size()}, {"bos", tokenizer.with_bos({})}, {"stops", Json::array()}};
  for (Token token = 0; token < tokenizer.size(); ++token) {
    if (tokenizer.ends_generation(token)) result["stops"].push_back(token);
  }
  for (const Json& entry : request.value("texts", Json::array())) {
    const auto text = entry.get<std::string>();
    const std::vector<Token> tokens = tokenizer.encode(text, Specials::as_text);
    result["as_text"].push_back(tokens);
    result["decoded"].push_back(decode(tokenizer, tokens));
    result["parsed"].push_back(tokenizer.encode(text, Specials::parse));
  }
  if (request.contains("written")) result["written"] = decode(tokenizer, request["written"]);
  const ChatTemplate chat_template(checkpoint);
  for (const Json& chat : request.value("chats", Json::array())) {
    std::vector<ChatMessage> messages;
    for (const Json& message : chat) messages.push_back({message.at("role"), message.at("content")});
    result["rendered"].push_back(chat_template.render(messages).text());
    result["prompts"].push_back(chat_prompt(tokenizer, chat_template, messages));
  }
  return result;
}

Json answer(const Json& request) {
  try {
    return request.contains("model") ? use_model(request) : render(request);
  } catch (const Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace
}  // namespace tidepool

int main(int argc, char** argv) try {
  if (argc > 1) {
    std::cout << tidepool::read_text_file(argv[1]);
    return 0;
  }
  std::ios::sync_with_stdio(false);
  tidepool::Json results = tidepool::Json::array();
  for (const tidepool::Json& request : tidepool::Json::parse(std::cin)) results.push_back(tidepool::answer(request));
  std::cout << results.dump();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
