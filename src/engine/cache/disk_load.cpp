#include "engine/cache/disk_load.h"

#include <algorithm>
#include <utility>

namespace tidepool {
namespace {

constexpr size_t kReadsAhead = 64;
constexpr size_t kBatch = 32;  // of reads that are taken at once, since that searches the cache for the whole text
// A load costs steps some time for each chunk, which at this rate is under a tenth of theirs.
constexpr double kBytesPerSecondBesideSteps = 1.2e9;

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
  give_up();
  if (spared_) memory_.stop_sparing(*spared_);
  if (slot_) memory_.give_back(*slot_);
}

bool DiskLoad::advance(bool alone) {
  if (state_read_.valid() && is_ready(state_read_)) return take_state(), true;
  const bool searched = search_.valid() && is_ready(search_);
  if (searched) found_ = result_or_empty(search_);
  const bool took = take_chunks();
  const bool asked = read_ahead(alone);
  if (wants_chunks() || !wants_state() || !memory_.prepare_slots(1)) return searched || took || asked;
  read_state();
  return true;
}

bool DiskLoad::read_ahead(bool alone) {
  if (chunks_asked_ >= found_.chunks.size()) return false;
  const size_t left = found_.chunks.size() - chunks_asked_;
  const double paced =
      since_asked_.seconds() * kBytesPerSecondBesideSteps / static_cast<double>(runner_.kv().packed_bytes());
  const size_t most = std::min(kReadsAhead - chunk_reads_.size(), alone ? left : static_cast<size_t>(paced));
  if (most < std::min(kBatch, left)) return false;
  const auto count = static_cast<int>(std::min(most, left));
  if (memory_.make_room_around_loads(count) == Vacancy::coming) return false;
  since_asked_ = {};
  for (int i = 0; i < count; ++i) {
    if (memory_.make_room_around_loads(1) != Vacancy::enough) return found_ = {}, true;
    read_chunk(found_.chunks[chunks_asked_++]);
  }
  return true;
}

void DiskLoad::read_chunk(const DiskKey& key) {
  const int chunk = runner_.allocator().create_retained();
  const auto bytes = std::make_shared<const ChunkBytes>(runner_.kv().bytes_of(chunk));
  const auto expects = [bytes](size_t length) { return bytes->takes(length); };
  const auto fill = [bytes, loan = memory_.chunk_loans().lend(chunk)](std::span<const std::byte> packed) {
    bytes->unpack(packed);
  };
  chunk_reads_.push_back({.chunk = chunk, .end = key.end, .filled = tier_.read(key, expects, fill)});
}

bool DiskLoad::take_chunks() {
  const auto is_pending = [](const ChunkRead& read) { return !is_ready(read.filled); };
  const size_t ready = std::ranges::find_if(chunk_reads_, is_pending) - chunk_reads_.begin();
  if (ready == 0 || ready < std::min(kBatch, chunk_reads_.size())) return false;
  const std::optional<PrefixTree::Match> known = find_loaded();
  if (!known) return give_up(), true;
  set_loaded(*known);

  std::vector<int32_t> chunks;
  chunks.reserve(known->path.size() + ready);
  for (const PrefixNode* node : known->path) chunks.push_back(node->chunk);
  int length = loaded_;
  for (size_t i = 0; i < ready; ++i) {
    ChunkRead& read = chunk_reads_.front();
    if (!result_or_empty(read.filled)) {
      give_up();
      break;
    }
    chunks.push_back(read.chunk);
    length = read.end;
    chunk_reads_.pop_front();
  }

  set_loaded(memory_.insert(root_, std::span(tokens_).first(length), chunks, {.tokens = length}));
  for (const int32_t chunk : std::span(chunks).subspan(known->path.size())) {
    if (PrefixNode* node = memory_.tree().node_of(chunk)) node->on_disk = true;
    runner_.allocator().release(chunk);
  }
  return true;
}

void DiskLoad::read_state() {
  state_asked_ = true;
  const std::optional<PrefixTree::Match> text = find_loaded();
  if (!text) return;
  const DiskKey& key = found_.state.value();
  slot_ = memory_.take_slot({.owner = text->path[(key.end - 1) / kChunkTokens], .state = {.length = key.end}});
  if (slot_)
    state_read_ = tier_.read_into(key, {.parts = runner_.slot_parts(*slot_), .loan = memory_.lend_slot(*slot_)});
}

void DiskLoad::take_state() {
  const bool intact = result_or_empty(state_read_);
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
  for (; !chunk_reads_.empty(); chunk_reads_.pop_front()) runner_.allocator().release(chunk_reads_.front().chunk);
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
