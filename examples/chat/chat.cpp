// chat MODEL QUESTION: prints the answer as it is decoded.
#include <tidepool/tidepool.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: chat MODEL QUESTION");
  const tidepool::LanguageModel model(argv[1], {"--max-ctx", "4096", "--quiet"});
  tidepool::GenerationOptions options;
  options.max_tokens = 256;
  options.on_text = [](std::string_view piece) { return (std::cout << piece << std::flush).good(); };
  const tidepool::Generation answer = model.chat({{"user", argv[2]}}, options);
  std::cout << "\n(" << answer.written_tokens << " tokens" << (answer.complete ? "" : ", cut short") << ")\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
