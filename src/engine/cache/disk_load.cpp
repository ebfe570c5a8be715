#include "engine/cache/disk_load.h"

#include <algorithm>
#include <utility>

#include "base/stopwatch.h"

namespace tidepool {
namespace {

constexpr size_t kReadsAhead = 32;

}  // namespace

DiskLoad::DiskLoad(Runner& runner, MemoryCache& memory, DiskTier& tier, const Digest& root,
                   std::span<const Token> tokens, int resumable)
    : runner_(runner), memory_(memory), tier_(tier), root_(root), tokens_(tokens.begin(), tokens.end()) {
  PrefixTree::Match known = memory.tree().find(root, tokens, /*exact_only=*/true);
  known.path.resize(known.length / kChunkTokens);
  known.length = static_cast<int>(known.path.size()) * kChunkTokens;
  search_ = tier.search({.root = root,
                         .tokens = tokens_,
                         .in_memory = known.length,
                         .resumable = resumable,
                         .stateful = runner.stateful()});
  set_loaded(known);
}

DiskLoad::~DiskLoad() {
  if (spared_) memory_.stop_sparing(*spared_);
  if (slot_) memory_.give_back(*slot_);
}

bool DiskLoad::advance(double seconds, bool alone) {
  if (search_.valid() && disk::is_ready(search_)) {
    found_ = disk::result_or_empty(search_);
  } else if (!chunk_reads_.empty() && disk::is_ready(chunk_reads_.front())) {
    const bool has_memory = runner_.allocator().prepare(kReadsAhead);
    if (seconds > 0 && (has_memory || alone)) take_chunks(seconds);
  } else if (state_read_.valid() && disk::is_ready(state_read_)) {
    take_state();
    return true;
  } else {
    return false;
  }
  read_ahead();
  if (chunk_reads_.empty() && found_.state) read_state();
  return true;
}

void DiskLoad::read_ahead() {
  const size_t last = std::min(found_.chunks.size(), chunks_taken_ + kReadsAhead);
  for (size_t next = chunks_taken_ + chunk_reads_.size(); next < last; ++next)
    chunk_reads_.push_back(tier_.read(found_.chunks[next], runner_.kv().packed_bytes()));
}

void DiskLoad::take_chunks(double seconds) {
  const Stopwatch watch;
  const std::optional<PrefixTree::Match> known = find_loaded();
  if (!known) return give_up();
  set_loaded(*known);
  std::vector<int32_t> chunks;
  chunks.reserve(known->path.size() + chunk_reads_.size());
  for (const PrefixNode* node : known->path) chunks.push_back(node->chunk);
  int length = loaded_;
  do {
    const std::vector<std::byte> bytes = disk::result_or_empty(chunk_reads_.front());
    chunk_reads_.pop_front();
    if (bytes.empty() || !memory_.make_room_around_loads(1)) {
      give_up();
    } else {
      chunks.push_back(runner_.kv().unpack(bytes));
      length = found_.chunks[chunks_taken_++].end;
    }
  } while (!chunk_reads_.empty() && disk::is_ready(chunk_reads_.front()) && watch.seconds() < seconds);

  set_loaded(memory_.insert(root_, std::span(tokens_).first(length), chunks, {.tokens = length}));
  for (const int32_t chunk : std::span(chunks).subspan(known->path.size())) {
    if (PrefixNode* node = memory_.tree().node_of(chunk)) node->on_disk = true;
    runner_.allocator().release(chunk);
  }
}

void DiskLoad::read_state() {
  const std::optional<PrefixTree::Match> text = find_loaded();
  if (!text) return;
  const DiskKey& key = found_.state.value();
  slot_ = memory_.take_slot({.owner = text->path[(key.end - 1) / kChunkTokens], .state = {.length = key.end}});
  if (slot_) state_read_ = tier_.read_into(key, {.parts = runner_.slot_parts(*slot_), .loan = memory_.lend(*slot_)});
}

void DiskLoad::take_state() {
  const bool intact = disk::result_or_empty(state_read_);
  const std::optional<PrefixTree::Match> text = find_loaded();
  if (!intact || !text) return;
  const int length = found_.state.value().end;
  PrefixNode& owner = *text->path[(length - 1) / kChunkTokens];
  if (owner.state_at(length) != nullptr) return;  // another job was quicker
  memory_.tree().add_state(owner,
                           {.length = length, .slot = slot_.value(), .used_at = memory_.tree().now(), .on_disk = true});
  slot_.reset();
}

void DiskLoad::give_up() {
  found_ = {};
  chunk_reads_.clear();
}

std::optional<PrefixTree::Match> DiskLoad::find_loaded() {
  PrefixTree::Match text = memory_.tree().find(root_, std::span(tokens_).first(loaded_), /*exact_only=*/true);
  return text.length == loaded_ ? std::optional(std::move(text)) : std::nullopt;
}

void DiskLoad::set_loaded(const PrefixTree::Match& text) {
  loaded_ = text.length;
  if (text.path.empty()) return;
  const int last = text.path.back()->chunk;
  memory_.spare(last);
  if (const std::optional<int> earlier = std::exchange(spared_, last)) memory_.stop_sparing(*earlier);
}

}  // namespace tidepool
