#include "cli/plot.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace tidepool::cli {
namespace {

constexpr int kDepthBins = 5;
constexpr double kTop = 70;
constexpr double kHeight = 240;
constexpr double kWidth = 340;
constexpr double kMapLeft = 80;
constexpr double kCurveLeft = 520;

// No text here comes from the user, so none needs escaping.
std::string label(double x, double y, std::string_view text, std::string_view anchor = "middle",
                  std::string_view colour = "#222") {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" fill="{}">{}</text>)", x, y + 4, anchor, colour,
                     text) +
         '\n';
}

std::string line(double x1, double y1, double x2, double y2, std::string_view colour) {
  return fmt::format(R"(<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" stroke="{}"/>)", x1, y1, x2, y2, colour) +
         '\n';
}

std::string cell(double x, double y, double width, double height, const eval::Tally& tally) {
  const std::optional<eval::Estimate> score = tally.score();
  const std::string colour = score ? fmt::format("hsl(205,65%,{:.0f}%)", 95 - 58 * score->value) : "#eee";
  return fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}" stroke="white"/>)", x, y,
                     width, height, colour) +
         label(x + width / 2, y + height / 2, score ? fmt::format("{}/{}", tally.solved, tally.solved_in_full) : "-",
               "middle", score && score->value > 0.7 ? "white" : "#222");
}

std::string depth_map(const eval::Result& result) {
  const std::vector<int>& lengths = result.options.lengths;
  const double width = kWidth / static_cast<double>(lengths.size());
  const double height = kHeight / kDepthBins;
  std::string svg = label(kMapLeft + kWidth / 2, kTop - 18, "Retrieved, of those that full attention retrieves");
  for (int bin = 0; bin < kDepthBins; ++bin) {
    svg += label(kMapLeft - 8, kTop + (bin + 0.5) * height,
                 fmt::format("{}-{} %", 100 * bin / kDepthBins, 100 * (bin + 1) / kDepthBins), "end");
    for (size_t i = 0; i < lengths.size(); ++i) {
      const eval::Tally tally = result.tally(result.trials.front(), [&](const eval::Case& each) {
        return eval::is_retrieval(each.task) && each.length == lengths[i] &&
               static_cast<int>(each.depth * kDepthBins) == bin;
      });
      const double x = kMapLeft + static_cast<double>(i) * width;
      svg += cell(x, kTop + bin * height, width, height, tally);
      if (bin == 0) svg += label(x + width / 2, kTop + kHeight + 14, std::to_string(lengths[i]));
    }
  }
  return svg +
         label(kMapLeft + kWidth / 2, kTop + kHeight + 36, "context length (across) and depth of the fact (down)");
}

std::string budget_curves(const eval::Result& result) {
  std::vector<eval::Trial> trials = result.trials;
  std::erase_if(trials, [](const eval::Trial& trial) { return trial.keep_ratio.has_value(); });
  std::sort(trials.begin(), trials.end(),
            [](const eval::Trial& a, const eval::Trial& b) { return a.budget < b.budget; });
  const double octaves = std::log2(static_cast<double>(trials.back().budget) / trials.front().budget);
  const auto x_of = [&](int budget) {
    return kCurveLeft +
           kWidth * (std::log2(static_cast<double>(budget) / trials.front().budget) + 0.25) / (octaves + 0.5);
  };
  const auto y_of = [](double share) { return kTop + kHeight * (1 - share); };

  std::string svg = label(kCurveLeft + kWidth / 2, kTop + kHeight + 36, "budget, in tokens; bars are 95 % intervals");
  for (int percent = 0; percent <= 100; percent += 25) {
    const double y = y_of(percent / 100.0);
    svg += line(kCurveLeft, y, kCurveLeft + kWidth, y, "#ddd") +
           label(kCurveLeft - 8, y, fmt::format("{} %", percent), "end");
  }
  const bool partial = result.plan.limits.kv.partial();
  for (const eval::Trial& trial : trials)
    svg += label(x_of(trial.budget), kTop + kHeight + 14, partial ? std::to_string(trial.budget) : "all");

  const auto curve = [&](std::string_view name, std::string_view colour, double side, const auto& estimate_of) {
    svg += label(kCurveLeft + kWidth * (0.5 + side / 5), kTop - 18, name, "middle", colour);
    std::string points;
    for (const eval::Trial& trial : trials) {
      const std::optional<eval::Estimate> estimate = estimate_of(trial);
      if (!estimate) continue;
      const double x = x_of(trial.budget) + 3 * side;
      points += fmt::format("{:.1f},{:.1f} ", x, y_of(estimate->value));
      svg += line(x, y_of(estimate->low), x, y_of(estimate->high), colour);
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5" fill="{}"/>)", x, y_of(estimate->value), colour);
    }
    svg += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="2"/>)", points, colour);
  };
  curve("retrieval", "#21699c", /*side=*/-1, [&](const eval::Trial& trial) { return result.retrieval(trial).score(); });
  curve("top-1 agreement", "#c2610c", /*side=*/1, [](const eval::Trial& trial) { return trial.top1_agreement; });
  return svg;
}

}  // namespace

std::string plot_evaluation(const eval::Result& result) {
  const Plan& plan = result.plan;
  const std::string title =
      fmt::format("Policy {}, pool {}, keys {}, values {}, against full attention in f16", name_of(plan.policy),
                  plan.pool_tokens(), name_of(plan.format.keys), name_of(plan.format.values));
  return R"(<svg xmlns="http://www.w3.org/2000/svg" width="900" height="370" font-family="sans-serif" font-size="13">)"
         R"(<rect width="900" height="370" fill="white"/>)" +
         label(450, 20, title) + depth_map(result) + budget_curves(result) + "\n</svg>\n";
}

}  // namespace tidepool::cli
