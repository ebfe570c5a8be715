#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "base/assert.h"
#include "device/transfer.h"
#include "support/forwarding_device.h"

// On a GPU, two runs that round otherwise may rank two close pages otherwise, and part by more than their rounding.
// So the run under test has its choices recorded, and the run that it is compared with is held to them.
namespace tidepool::testing {

class PageChoices {
 public:
  using Place = std::tuple<int, int, int>;  // layer, KV head and position
  using Ranked = std::map<int32_t, float>;  // each page's log_weight

  size_t recorded() const { return records_.size(); }
  bool holding() const { return holding_; }

  // Calls run() with the choices held to those recorded from `begin` to `end`. Returns the share of the pages that
  // the run would have chosen otherwise.
  template <typename Run>
  double hold(size_t begin, size_t end, const Run& run) {
    held_.clear();
    for (size_t i = begin; i < end; ++i) held_.emplace(records_[i].first, &records_[i].second);
    holding_ = true;
    pages_ = overruled_pages_ = 0;
    run();
    holding_ = false;
    return pages_ > 0 ? static_cast<double>(overruled_pages_) / pages_ : 0;
  }

  // Other sequences and rejected guesses pass through the same places, so a held row takes the nearest record.
  void visit(const Place& place, Ranked& own) {
    if (!holding_) return void(records_.emplace_back(place, own));
    const auto [first, last] = held_.equal_range(place);
    const auto nearest = std::min_element(
        first, last, [&](const auto& a, const auto& b) { return distance(*a.second, own) < distance(*b.second, own); });
    pages_ += static_cast<int>(own.size());
    for (const auto& [page, log_weight] : own)
      overruled_pages_ += nearest != last && nearest->second->contains(page) ? 0 : 1;
    if (nearest != last) own = *nearest->second;
  }

 private:
  static float distance(const Ranked& a, const Ranked& b) {
    float sum = 0;
    for (const auto& [page, log_weight] : a)
      sum += b.contains(page) ? std::min(std::abs(log_weight - b.at(page)), 1.0F) : 1;
    return sum;
  }

  std::vector<std::pair<Place, Ranked>> records_;
  std::multimap<Place, const Ranked*> held_;
  bool holding_ = false;
  int pages_ = 0;
  int overruled_pages_ = 0;
};

// Shows a device's choices to a PageChoices. Steps that are recorded are replayed as ever, with copies added to them.
class ChoiceSpy final : public ForwardingDevice {
 public:
  ChoiceSpy(std::unique_ptr<Device> device, PageChoices& choices)
      : ForwardingDevice(std::move(device)), choices_(choices), copies_(inner().allocate(kCopyBytes)) {}

  void replay(uint64_t key, const std::function<void()>& enqueue) override {
    if (choices_.holding()) return enqueue();
    inner().replay(key, [&] {
      capturing_.emplace();
      copied_bytes_ = 0;
      enqueue();
      copied_[key] = *std::exchange(capturing_, {});
    });
    for (const ChooseArgs& args : copied_[key]) show(args);
  }

  void choose_pages(const ChooseArgs& args) override {
    inner().choose_pages(args);
    if (args.kv.shape.window > 0 || args.recall.ranked_pages == 0) return;
    if (!capturing_) return show(args);
    PageChoice& copy = capturing_->emplace_back(args).choice;  // the next layer overwrites the lists
    copy.pages = keep_copy(copy.pages, entries(args));
    copy.log_weights = keep_copy(copy.log_weights, entries(args));
  }

 private:
  static constexpr size_t kCopyBytes = size_t{4} << 20;

  static size_t entries(const ChooseArgs& args) {
    return static_cast<size_t>(args.batch.generated_rows) * args.kv.shape.kv_heads * args.choice.capacity;
  }

  template <typename T>
  T* keep_copy(const T* from, size_t count) {
    auto* to = reinterpret_cast<T*>(copies_.data() + copied_bytes_);
    copied_bytes_ += count * sizeof(T);
    TIDEPOOL_ASSERT(copied_bytes_ <= kCopyBytes);
    inner().copy(to, from, count * sizeof(T));
    return to;
  }

  void show(const ChooseArgs& args) {
    const std::vector<Row> rows = download(inner(), args.batch.rows, args.batch.generated_rows);
    const std::vector<Span> spans = download(inner(), args.batch.spans, args.batch.generated_spans);
    std::vector<int32_t> pages = download(inner(), args.choice.pages, entries(args));
    std::vector<float> log_weights = download(inner(), args.choice.log_weights, entries(args));
    const int heads = args.kv.shape.kv_heads;
    for (int list = 0; list < std::ssize(rows) * heads; ++list) {
      const Row& row = rows[list / heads];
      const Recall::Candidates candidates = args.recall.candidates(row.position, spans[row.span].pinned_tokens);
      if (candidates.empty()) continue;
      int at = list * args.choice.capacity + candidates.begin;
      PageChoices::Ranked ranked;
      for (int i = at; i < at + candidates.ranked; ++i) ranked[pages[i]] = log_weights[i];
      choices_.visit({args.layer, list % heads, row.position}, ranked);
      for (const auto& [page, log_weight] : ranked)
        std::tie(pages[at], log_weights[at]) = std::pair(page, log_weight), ++at;
    }
    if (!choices_.holding()) return;
    inner().copy(args.choice.pages, pages.data(), pages.size() * sizeof(int32_t));
    inner().copy(args.choice.log_weights, log_weights.data(), log_weights.size() * sizeof(float));
  }

  PageChoices& choices_;
  Buffer copies_;
  size_t copied_bytes_ = 0;
  std::optional<std::vector<ChooseArgs>> capturing_;
  std::map<uint64_t, std::vector<ChooseArgs>> copied_;  // by the key of their step
};

// Rounding tips a few close rankings. A wrong index, or a wrong query, tips most.
inline constexpr double kMostOverruledShare = 0.05;

}  // namespace tidepool::testing
