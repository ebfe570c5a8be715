#pragma once

#include <array>
#include <string_view>

#include "text/reply/syntax.h"
#include "text/schema/layout.h"

namespace tidepool::schema {

// How a string or a key ends, and what it cannot hold.
struct Quoting {
  std::string_view close;  // its first byte does not come again in it
  std::string_view banned;
  bool escapes = false;    // JSON's, and then no control character may stand as it is
  bool own_lines = false;  // a line end after the opening and one before the close are no part of it
  bool quotable = false;   // the close is text if more than spaces or a tag follows on its line
};

// After a quotable close, and any spaces, these show that it was meant.
inline constexpr std::string_view kAfterClose = "<\n\r\t";

inline constexpr Quoting kJsonQuoting{.close = "\"", .escapes = true};
inline constexpr Quoting kGemmaQuoting{kGemmaQuote};
inline constexpr Quoting kBareKeyQuoting{":", " \t\r\n,{}[]<\"'="};
inline constexpr Quoting kXmlKeyQuoting{">", "\n<"};
inline constexpr Quoting kXmlValueQuoting{.close = "</parameter>", .own_lines = true, .quotable = true};
inline constexpr Quoting kArgKeyQuoting{"</arg_key>"};
inline constexpr Quoting kArgValueQuoting{.close = "</arg_value>", .quotable = true};

// The marks of an object in one notation.
struct Marks {
  std::string_view key_open;
  const Quoting* key;
  std::string_view value_open;
  const Quoting* string;
  std::string_view close;
  bool tagged;  // it has no opening and no commas. Strings have no opening either, and every value ends as they do.
};

inline const Marks& marks_of(Notation notation) {
  static constexpr std::array kMarks = {
      Marks{"\"", &kJsonQuoting, ":", &kJsonQuoting, "}", false},
      Marks{kGemmaQuote, &kGemmaQuoting, ":", &kGemmaQuoting, "}", false},
      Marks{"<parameter=", &kXmlKeyQuoting, "", &kXmlValueQuoting, "</function>", true},
      Marks{"<arg_key>", &kArgKeyQuoting, "<arg_value>", &kArgValueQuoting, kCallTags.close, true}};
  return kMarks[static_cast<int>(notation)];
}

}  // namespace tidepool::schema
