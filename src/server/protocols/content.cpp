#include "server/protocols/content.h"

#include <openssl/evp.h>

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "text/text_file.h"

namespace tidepool::server {
namespace {

constexpr size_t kLongestWord = 1024;

std::optional<std::string> from_base64(std::string digits) {
  std::erase_if(digits, [](char c) { return c == '\n' || c == '\r' || c == ' '; });
  digits.erase(digits.find_last_not_of('=') + 1);
  const size_t size = digits.size() * 3 / 4;
  digits.append(-digits.size() % 4, '=');
  std::string bytes(digits.size() / 4 * 3, '\0');
  if (EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                      reinterpret_cast<const unsigned char*>(digits.data()), static_cast<int>(digits.size())) < 0)
    return {};
  return bytes.substr(0, size);
}

// From base64 or a data URL, if that holds text. Clients give source files all sorts of media types.
std::optional<std::string> text_of_file(const Field& data) {
  if (!data.is_text()) return {};
  std::string_view digits = data.text();
  if (digits.starts_with("data:")) {
    const size_t comma = digits.find(',');
    if (comma == std::string_view::npos || !digits.substr(0, comma).ends_with(";base64")) return {};
    digits.remove_prefix(comma + 1);
  }
  const std::optional<std::string> bytes = from_base64(std::string(digits));
  try {
    return bytes ? std::optional(decode_text(*bytes, "an attached file")) : std::nullopt;
  } catch (const Error&) {
    return {};
  }
}

std::optional<std::string> headed(std::initializer_list<Field> headings, const std::optional<std::string>& body) {
  if (!body) return {};
  std::string text;
  for (const Field& heading : headings) {
    if (heading.present()) add_line(text, heading.text());
  }
  add_line(text, *body);
  return text;
}

std::optional<std::string> text_of_source(const Field& source, Attachments attachments) {
  if (source["type"] == "text") return source["data"].text();
  if (source["type"] == "content") return read_text(source["content"], attachments);
  return text_of_file(source["data"]);
}

// Empty if it is not text.
std::optional<std::string> own_text(const Field& part, std::string_view type, Attachments attachments) {
  if (type.ends_with("text") || type == "refusal") return (part["refusal"] | part["text"]).text();
  if (type == "compaction") return part["content"].text_or("");
  if (type == "search_result") return headed({part["title"], part["source"]}, read_text(part["content"], attachments));
  if (type == "document") return headed({part["title"], part["context"]}, text_of_source(part["source"], attachments));
  if (type != "input_file" && type != "file") return {};
  const Field file = part["file"] | part;
  return headed({file["filename"]}, text_of_file(file["file_data"]));
}

// Markers for caching go too, since clients move them with every turn.
void drop_opaque(Json& value) {
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    if (text.size() > kLongestWord && text.find(' ') == std::string::npos) value = "[data omitted]";
  }
  if (value.is_object()) {
    for (const char* key : {"cache_control", "prompt_cache_breakpoint", "encrypted_content", "encrypted_index"})
      value.erase(key);
  }
  if (value.is_structured()) std::for_each(value.begin(), value.end(), drop_opaque);
}

}  // namespace

std::string read_text(const Field& content, Attachments attachments) {
  if (content.is_text()) return content.text();
  if (content.present() && !content.is_list()) content.refuse("must be a string or a list of parts");
  std::string text;
  for (const Field& part : content.items()) add_line(text, text_of_part(part, attachments));
  return text;
}

std::string text_of_part(const Field& part, Attachments attachments) {
  if (part.is_text()) return part.text();
  const std::string type = part["type"].text_or("text");
  if (std::optional<std::string> text = own_text(part, type, attachments)) return std::move(*text);
  if (attachments == Attachments::refuse)
    part.refuse("is of a type that this model, which reads only text, cannot take", type);
  const auto is = [&](const char* kind) { return type.find(kind) != std::string::npos; };
  if (is("image")) return "[image omitted: this model reads only text]";
  if (is("audio") || is("video") || type.ends_with("file") || type == "document")
    return "[attachment omitted: this model reads only text]";
  return text_of_unknown(part);
}

void add_line(std::string& text, std::string_view more) {
  if (!text.empty() && !text.ends_with('\n')) text += '\n';
  text += more;
}

std::string text_of_unknown(const Field& item) {
  Json value = item.json();
  drop_opaque(value);
  return dump(value);
}

}  // namespace tidepool::server
