#include "text/jinja/context.h"

#include "text/unicode.h"

namespace tidepool::jinja {

void TextBuilder::append_rewritten(const MarkedText& text, const std::function<void(char32_t, std::string&)>& rewrite) {
  context_.spend_on(text);
  size_t done = 0;
  const auto append_up_to = [&](size_t end, TextSource source) {
    std::string out;
    while (done < end) {
      const Utf8Character character = first_character(std::string_view(text.text()).substr(done));
      rewrite(character.code, out);
      done += character.size;
    }
    append(out, source);
  };
  for (const auto [begin, end] : text.marks()) {
    append_up_to(begin, TextSource::trusted);
    append_up_to(end, TextSource::user);
  }
  append_up_to(text.size(), TextSource::trusted);
}

const Value* Call::find(size_t position, std::string_view name) const {
  if (position < positional.size()) return &positional[position];
  context.spend(kStepWork, named.size());
  for (const auto& [key, value] : named) {
    if (key == name) return &value;
  }
  return nullptr;
}

Value Call::argument(size_t position, std::string_view name, const Value& otherwise) const {
  const Value* given = find(position, name);
  return given != nullptr ? *given : otherwise;
}

}  // namespace tidepool::jinja
