#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/conversation.h"
#include "cli/terminal.h"

namespace tidepool::cli {

// Of the target, only the tokenizer and the template are read.
int compress(const Arguments& arguments) {
  check_input(arguments);
  const std::string text = read_input(arguments.input);
  if (text.empty()) fail("there is nothing to compress; give some text with -p or -f");
  const Progress progress = progress_for(arguments);
  const Checkpoint checkpoint = Checkpoint::open(arguments.model, progress);
  const Conversation conversation(arguments, checkpoint);
  const DeviceOptions device = find_resources(arguments.settings).rooms.front().device;
  Scorer scorer(plan_lone_scorer(checkpoint.path(), arguments.settings, device), device, progress);
  Compressor compressor(arguments.settings.compression, scorer);
  const Request request = conversation.request_for(text, compressor, {.progress = progress});

  std::string prompt;
  for (const Token token : request.prompt) prompt += conversation.tokenizer().piece(token);
  if (arguments.json) {
    print({compression_json(request, prompt)});
  } else {
    print_reply_text(prompt.ends_with('\n') ? prompt : prompt + '\n');
  }
  log_info("{}; the model would read {} tokens", describe_compression(request.compressed), request.prompt.size());
  return 0;
}

}  // namespace tidepool::cli
