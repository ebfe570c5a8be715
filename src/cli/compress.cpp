#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "service/shorten.h"

namespace tidepool::cli {

// Of the target, only the tokenizer and the template are read.
int compress(const Arguments& arguments) {
  const std::string text = read_input(arguments.input);
  service::Query query = query_for(arguments, text);
  if (text.empty()) fail("there is nothing to compress; give some text with -p or -f");
  const Progress progress = progress_for(arguments);
  const Checkpoint checkpoint = Checkpoint::open(arguments.model, progress);
  const Tokenizer tokenizer(checkpoint);
  const service::ChatRenderer renderer(checkpoint, tokenizer, arguments.options.chat_template_file,
                                       arguments.options.thinking);
  const DeviceOptions device = find_resources(arguments.settings).rooms.front().device;
  Scorer scorer(plan_lone_scorer(checkpoint.path(), arguments.settings, device), device, progress);
  Compressor compressor(arguments.settings.compression, scorer);
  const Compressed compressed = service::shorten(query, compressor, tokenizer);
  Request request = renderer.render(query.prompt).request;
  request.compressed = compressed;

  std::string prompt;
  for (const Token token : request.prompt) prompt += tokenizer.piece(token);
  if (arguments.json) {
    print({compression_json(request, prompt)});
  } else {
    print_reply_text(prompt.ends_with('\n') ? prompt : prompt + '\n');
  }
  log_info("{}; the model would read {} tokens", describe_compression(request.compressed), request.prompt.size());
  return 0;
}

}  // namespace tidepool::cli
