#include "service/flags/config_flags.h"
#include "service/flags/flags.h"

namespace tidepool::service {
namespace {

using Point = std::pair<int, float>;

std::optional<std::vector<Point>> parse_curve(std::string text) {
  std::ranges::replace(text, ' ', ',');
  const auto curve = parse_set<Point>(text, [](std::string_view item) -> std::optional<Point> {
    const size_t colon = item.find(':');
    if (colon == std::string_view::npos) return {};
    const std::optional<int> tokens = parse_tokens(item.substr(0, colon), 0);
    const std::optional<float> ratio = parse_keep_ratio(item.substr(colon + 1));
    return tokens && ratio ? std::optional(Point(*tokens, *ratio)) : std::nullopt;
  });
  return curve && std::ranges::adjacent_find(*curve, {}, &Point::first) == curve->end() ? curve : std::nullopt;
}

}  // namespace

void add_prefill_flags(FlagTable& table, Settings& settings) {
  Flags flags(table, "A sooner first token (all approximate)");
  PrefillSettings& prefill = settings.prefill;
  flags.choice("--kvflash-prefill", prefill.mode, kPrefillNames, "What a long prompt's tokens attend to");
  flags.number(
      "--prefill-alpha", prefill.alpha, kShareRange,
      fmt::format("Under sparse, drop chunks below this share of the best one's mass (default {})", prefill.alpha));
  flags.number("--prefill-density", prefill.density, kShareRange, "And keep at most this share of them (default 1)");

  CompressionSettings& compression = settings.compression;
  flags.choice("--prefill-compression", compression.mode, kCompressionNames, "Whether a scorer shortens prompts");
  flags.tokens("--prefill-threshold", compression.threshold, 0,
               "Under auto, the shortest turn that is (default 32000)");
  flags.number("--prefill-keep-ratio", compression.keep_ratio, kKeepRatioRange,
               fmt::format("The share of a turn that is kept (default {})", compression.keep_ratio));
  flags.parsed("--prefill-curve", compression.curve, "N:X[,N:X...]", "That share by the turn's length, in its place",
               fmt::format("different lengths, each with a ratio from {} to 1, such as 32K:0.1,128K:0.05",
                           CompressionSettings::kLeastKeepRatio),
               parse_curve);
  flags.text("--prefill-drafter", settings.scorer,
             "The scorer model, of the drafter policy too (default: one beside the target)");
}

}  // namespace tidepool::service
