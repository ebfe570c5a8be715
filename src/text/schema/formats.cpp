#include "text/schema/formats.h"

#include <fmt/core.h>

#include <map>
#include <string>

namespace tidepool::schema {
namespace {

// RFC 3339
std::string date_pattern() {
  const std::string_view by_four = "(0[48]|[2468][048]|[13579][26])";
  return fmt::format(R"((\d{{4}}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
                     R"(|(\d\d{0}|{0}00)-02-29))",
                     by_four);
}

// RFC 4291: eight groups, of which a run may be left out, and the last two may be an IPv4 address.
std::string ipv6_pattern(std::string_view ipv4) {
  const std::string_view group = "[0-9a-fA-F]{1,4}";
  std::string pattern = fmt::format("(({0}:){{6}}({0}:{0}|{1})", group, ipv4);
  for (int before = 0; before < 8; ++before) {
    pattern += before == 0 ? "|::" : fmt::format("|({}:){{{}}}:", group, before);
    if (before == 6) pattern += fmt::format("({})?", group);
    if (before < 6) pattern += fmt::format("(({0}:){{0,{1}}}({0}(:{0})?|{2}))?", group, 5 - before, ipv4);
  }
  return pattern + ")";
}

std::map<std::string_view, std::string> format_patterns() {
  const std::string date = date_pattern();
  const std::string time = R"(([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d))";
  const std::string hours = R"(T(\d+H(\d+M)?(\d+(\.\d+)?S)?|\d+M(\d+(\.\d+)?S)?|\d+(\.\d+)?S))";
  const std::string ipv4 = fmt::format(R"(({0}\.){{3}}{0})", R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))");
  const std::string host = fmt::format(R"({0}(\.{0})*)", "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?");
  const std::string uri = fmt::format("{0}*(#{0}*)?", R"(([\w.~:/?\[\]@!$&'()*+,;=-]|%[0-9a-fA-F]{2}))");
  const std::string pointer = "(/([^/~]|~[01])*)*";
  std::map<std::string_view, std::string> patterns = {
      {"date", date},
      {"time", time},
      {"date-time", date + "[Tt]" + time},
      {"duration", fmt::format(R"(P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({0})?|{0}))", hours)},
      {"email", fmt::format(R"({0}(\.{0})*@{1})", R"([\w!#$%&'*+/=?^`{|}~-]+)", host)},
      {"hostname", host},
      {"ipv4", ipv4},
      {"ipv6", ipv6_pattern(ipv4)},
      {"uuid", fmt::format("{0}{{8}}(-{0}{{4}}){{3}}-{0}{{12}}", "[0-9a-fA-F]")},
      {"uri", "[a-zA-Z][a-zA-Z0-9+.-]*:" + uri},
      {"uri-reference", uri},
      {"uri-template", R"(([^\x00-\x20"<>\\^`{|}]|\{[+#./;?&]?[\w%.,:*]+\})*)"},
      {"json-pointer", pointer},
      {"relative-json-pointer", R"((0|[1-9]\d*)(#|)" + pointer + ")"}};
  for (auto& [format, pattern] : patterns) pattern = fmt::format("^{}$", pattern);
  return patterns;
}

}  // namespace

std::string_view format_pattern(std::string_view format) {
  static const std::map<std::string_view, std::string> kPatterns = format_patterns();
  const auto found = kPatterns.find(format);
  return found == kPatterns.end() ? std::string_view() : found->second;
}

}  // namespace tidepool::schema
