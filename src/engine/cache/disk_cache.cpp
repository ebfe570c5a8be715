#include "engine/cache/disk_cache.h"

#include <algorithm>
#include <utility>

#include "engine/cache/save_points.h"

namespace tidepool {
namespace {

// What the writer is given ahead. A chunk that memory gives up waits behind this, and so may a job.
constexpr size_t kUsualQueueBytes = size_t{64} << 20;
constexpr size_t kUsualQueueChunks = 64;
// Copies of states are host memory that no plan accounts for.
constexpr size_t kMaxQueueBytes = size_t{512} << 20;
// Such a state is copied for the writer, which frees its slot at once, and is stored however short its text is.
constexpr size_t kSmallStateBytes = size_t{2} << 20;

// Of the node's tokens up to position `end`.
DiskKey key_of(const PrefixNode& node, int end, DiskKey::Part part) {
  const Digest& parent = node.parent->name;
  return {parent, end == node.end() ? node.name : chunk_name(parent, std::span(node.tokens).first(end - node.begin)),
          end, part};
}

bool unwritten_chunk(const PrefixNode& node) { return !node.on_disk && node.exactness.tokens > node.begin; }

}  // namespace

DiskCache::DiskCache(Runner& runner, MemoryCache& memory, const DiskPlan& plan, const Wakeup& wakeup)
    : runner_(runner), memory_(memory), tier_(plan.folder, plan.budget_bytes, [wakeup] { wakeup.signal(); }) {
  memory.set_lower_tier(this);
}

void DiskCache::begin_load(uint64_t job, const Digest& root, std::span<const Token> tokens, int resumable) {
  try {
    loads_.try_emplace(job, runner_, memory_, tier_, root, tokens, resumable);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the job misses
  }
}

bool DiskCache::is_loading(uint64_t job) const {
  const auto found = loads_.find(job);
  return found != loads_.end() && !found->second.done();
}

bool DiskCache::advance(bool alone) {
  bool progressed = notice_losses();
  for (auto& [job, load] : loads_) progressed |= load.advance(alone);
  while (!is_writer_behind() && write_next()) progressed = true;
  return progressed || memory_.chunk_loans().any_to_collect();
}

void DiskCache::remember(const PrefixTree::Match& text) {
  Check check;
  const auto expect = [&](const PrefixNode& node, int end, DiskKey::Part part) {
    check.chunks.push_back(node.chunk);
    check.keys.push_back(key_of(node, end, part));
  };
  for (PrefixNode* node : text.path) {
    if (node->on_disk) expect(*node, node->exactness.tokens, DiskKey::Part::chunk);
    for (const SavedState& state : node->states) {
      if (state.on_disk && state.used_at == memory_.tree().now()) expect(*node, state.length, DiskKey::Part::state);
    }
    if (unwritten_chunk(*node) || unwritten_state(*node) != nullptr) queue(*node);
  }
  if (check.keys.empty()) return;
  check.missing = tier_.touch(check.keys);
  checks_.push_back(std::move(check));
}

// The folder may have evicted an entry, or been cleared. A chunk's id may have gone to another text since the check.
bool DiskCache::notice_losses() {
  bool any = false;
  for (; !checks_.empty() && is_ready(checks_.front().missing); checks_.pop_front()) {
    Check& check = checks_.front();
    for (const size_t index : result_or_empty(check.missing)) {
      const DiskKey& key = check.keys[index];
      PrefixNode* node = memory_.tree().node_of(check.chunks[index]);
      if (node == nullptr || node->parent->name != key.parent) continue;
      if (key.part == DiskKey::Part::chunk) {
        node->on_disk = false;
      } else if (SavedState* state = node->state_at(key.end)) {
        state->on_disk = false;
      }
      queue(*node);
      any = true;
    }
  }
  return any;
}

void DiskCache::queue(const PrefixNode& node) {
  if (queued_.insert(node.chunk).second) unwritten_.push_back(node.chunk);
}

bool DiskCache::is_unwritten(const PrefixNode& owner, const SavedState& state) const {
  const bool worth_its_bytes = state.length >= kWorthSaving || runner_.state_bytes() <= kSmallStateBytes;
  return !state.on_disk && state.length <= owner.exactness.tokens && worth_its_bytes;
}

SavedState* DiskCache::unwritten_state(PrefixNode& node) const {
  const auto found =
      std::ranges::find_if(node.states, [&](const SavedState& each) { return is_unwritten(node, each); });
  return found == node.states.end() ? nullptr : &*found;
}

// Chunks that are being loaded count too, since a job waits for those.
bool DiskCache::is_writer_behind() const {
  const size_t lent = memory_.chunk_loans().chunks().size();
  return lent >= kUsualQueueChunks || lent * runner_.kv().packed_bytes() + tier_.queued_bytes() >= kUsualQueueBytes;
}

// False if nothing is queued.
bool DiskCache::write_next() {
  for (; !unwritten_.empty(); unwritten_.pop_front()) {
    if (PrefixNode* node = memory_.tree().node_of(unwritten_.front())) {
      if (unwritten_chunk(*node)) return save_chunk(*node), true;
      if (SavedState* state = unwritten_state(*node)) return save(*node, *state), true;
    }
    queued_.erase(unwritten_.front());
  }
  return false;
}

void DiskCache::save(PrefixNode& node) {
  save_chunk(node);
  for (SavedState& state : node.states) save(node, state);
}

void DiskCache::save(PrefixNode& owner, SavedState& state) {
  if (!is_unwritten(owner, state)) return;
  // A text that parts from this one just after the state has to find the chunk too. And a longer chunk may replace a
  // partial one before that is written.
  if (state.length < owner.exactness.tokens) write_chunk(owner, state.length);
  if (state.length == owner.exactness.tokens) save_chunk(owner);
  write_state(key_of(owner, state.length, DiskKey::Part::state), state.slot);
  state.on_disk = true;
}

void DiskCache::save_chunk(PrefixNode& node) {
  if (!unwritten_chunk(node)) return;
  write_chunk(node, node.exactness.tokens);
  node.on_disk = true;
}

// An entry that gets no memory counts as written, until the next use of its text finds it missing.
void DiskCache::write_chunk(const PrefixNode& node, int end) try {
  tier_.write_made(key_of(node, end, DiskKey::Part::chunk),
                   [bytes = runner_.kv().bytes_of(node.chunk), loan = memory_.chunk_loans().lend(node.chunk)] {
                     return bytes.pack();
                   });
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
}

void DiskCache::write_state(const DiskKey& key, int slot) try {
  const std::vector<std::span<std::byte>> parts = runner_.slot_parts(slot);
  if (runner_.state_bytes() > kSmallStateBytes || tier_.queued_bytes() >= kMaxQueueBytes)
    return tier_.write_from(key, {.parts = parts, .loan = memory_.lend_slot(slot)});
  std::vector<std::byte> bytes;
  for (const std::span<std::byte> part : parts) bytes.insert(bytes.end(), part.begin(), part.end());
  tier_.write(key, std::move(bytes));
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): as for a chunk
}

void DiskCache::start_writes() {
  while (write_next()) {
  }
}

void DiskCache::flush() {
  do {
    start_writes();
    await_writes();
    memory_.chunk_loans().collect();
    notice_losses();
  } while (!unwritten_.empty());
}

}  // namespace tidepool
