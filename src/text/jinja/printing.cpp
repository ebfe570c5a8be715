#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "text/jinja/operators.h"
#include "text/unicode.h"

namespace tidepool::jinja {
namespace {

std::string number_text(const Value& number) {
  if (number.is_whole()) return std::to_string(number.integer());
  const std::string text = fmt::format("{}", number.real());
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// Writes one of `characters` as a backslash and the matching one of `letters`. Returns whether `code` is among them.
bool append_short_escape(std::string& out, char32_t code, std::u32string_view characters, std::string_view letters) {
  const size_t index = characters.find(code);
  if (index == std::u32string_view::npos) return false;
  out += {'\\', letters[index]};
  return true;
}

bool is_printable(char32_t code) {
  const char group = utf8proc_category_string(static_cast<int32_t>(code))[0];
  return code == ' ' || (group != 'C' && group != 'Z');
}

void write_quoted(TextBuilder& out, const MarkedText& text) {
  const auto has = [&](char c) { return text.text().find(c) != std::string::npos; };
  const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
  out.append(quote);
  out.append_rewritten(text, [&](char32_t code, std::string& escaped) {
    if (append_short_escape(escaped, code, quote == "'" ? U"\\\n\r\t'" : U"\\\n\r\t", "\\nrt'")) return;
    if (is_printable(code)) return append_utf8(escaped, code);
    const char form = code < 0x100 ? 'x' : code < 0x10000 ? 'u' : 'U';
    escaped += fmt::format("\\{}{:0{}x}", form, uint32_t{code}, form == 'x' ? 2 : form == 'u' ? 4 : 8);
  });
  out.append(quote);
}

// Templates are written for Python, so a value inside a list or dict prints as repr() prints it.
void write_repr(TextBuilder& out, const Value& value) {
  switch (value.kind()) {
    case Kind::undefined:
      return out.append("Undefined");
    case Kind::none:
      return out.append("None");
    case Kind::boolean:
      return out.append(value.truthy() ? "True" : "False");
    case Kind::integer:
    case Kind::real:
      return out.append(number_text(value));
    case Kind::text:
      return write_quoted(out, value.text());
    case Kind::list: {
      const auto& [items, form] = value.list();
      out.append(form == List::Form::tuple ? "(" : "[");
      for (const Value& item : items) {
        if (&item != items.data()) out.append(", ");
        write_repr(out, item);
      }
      return out.append(form != List::Form::tuple ? "]" : items.size() == 1 ? ",)" : ")");
    }
    case Kind::dict:
      out.append("{");
      for (const auto& entry : value.dict()) {
        if (&entry != value.dict().data()) out.append(", ");
        write_repr(out, entry.first);
        out.append(": ");
        write_repr(out, entry.second);
      }
      return out.append("}");
    default:
      return out.append(fmt::format("<{}>", value.kind_name()));
  }
}

class JsonWriter {
 public:
  JsonWriter(Context& context, const JsonStyle& style) : context_(context), style_(style), out_(context) {}

  void write(const Value& value, int level) {
    switch (value.kind()) {
      case Kind::text:
        return write_string(value.text());
      case Kind::list:
        return write_items("[", value.list().items, "]", level);
      case Kind::dict: {
        context_.spend(2 * kStepWork, value.dict().size());
        Dict entries = value.dict();
        if (style_.sort_keys) {
          std::ranges::stable_sort(entries, [&](auto& a, auto& b) { return less(context_, a.first, b.first); });
        }
        return write_items("{", entries, "}", level);
      }
      default:
        return out_.append(scalar(value));
    }
  }

  MarkedText take() { return out_.take(); }

 private:
  static std::string scalar(const Value& value) {
    if (value.is(Kind::none)) return "null";
    if (value.is(Kind::boolean)) return value.truthy() ? "true" : "false";
    if (!value.is_number()) fail("{} cannot be written as JSON", value.kind_name());
    if (std::isnan(value.real())) return "NaN";
    if (std::isinf(value.real())) return value.real() > 0 ? "Infinity" : "-Infinity";
    return number_text(value);
  }

  void write(const Dict::value_type& entry, int level) {
    write(entry.first.is(Kind::text) ? entry.first : make_text(scalar(entry.first)), level);
    out_.append(style_.key_separator.text());
    write(entry.second, level);
  }

  template <typename Item>
  void write_items(std::string_view opening, const std::vector<Item>& items, std::string_view closing, int level) {
    out_.append(opening);
    for (const Item& item : items) {
      if (&item != items.data()) out_.append(style_.item_separator.text());
      start_line(level + 1);
      write(item, level + 1);
    }
    if (!items.empty()) start_line(level);
    out_.append(closing);
  }

  void start_line(int level) {
    if (style_.indent.is_absent()) return;
    out_.append("\n");
    for (int i = 0; i < level; ++i) out_.append(style_.indent.text());
  }

  void write_string(const MarkedText& text) {
    out_.append("\"");
    out_.append_rewritten(text, [&](char32_t code, std::string& escaped) {
      if (append_short_escape(escaped, code, U"\"\\\n\r\t\b\f", "\"\\nrtbf")) return;
      if (code >= ' ' && (code < 0x7F || !style_.ascii_only)) return append_utf8(escaped, code);
      const auto append_unit = [&](uint32_t unit) { escaped += fmt::format("\\u{:04x}", unit); };
      if (code < 0x10000) return append_unit(code);
      append_unit(0xD800 + ((code - 0x10000) >> 10));
      append_unit(0xDC00 + (code & 0x3FF));
    });
    out_.append("\"");
  }

  Context& context_;
  const JsonStyle& style_;
  TextBuilder out_;
};

}  // namespace

Value to_text(Context& context, const Value& value) {
  if (value.is(Kind::text)) return value;
  TextBuilder out(context);
  if (!value.is(Kind::undefined)) write_repr(out, value);
  return out.take();
}

MarkedText to_json(Context& context, const Value& value, const JsonStyle& style) {
  JsonWriter writer(context, style);
  writer.write(value, 0);
  return writer.take();
}

}  // namespace tidepool::jinja
