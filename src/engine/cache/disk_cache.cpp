#include "engine/cache/disk_cache.h"

#include <algorithm>
#include <future>

namespace tidepool {
namespace {

constexpr size_t kReadsAhead = 8;

// Of the node's tokens up to position `end`.
DiskKey key_of(const PrefixNode& node, int end, DiskKey::Part part) {
  const Digest& parent = node.parent->name;
  return {parent, end == node.end() ? node.name : chunk_name(parent, std::span(node.tokens).first(end - node.begin)),
          end, part};
}

bool is_unwritten(const PrefixNode& owner, const SavedState& state) {
  return !state.on_disk && state.length <= owner.exactness.tokens;
}

SavedState* unwritten_state(PrefixNode& node) {
  const auto found =
      std::ranges::find_if(node.states, [&](const SavedState& each) { return is_unwritten(node, each); });
  return found == node.states.end() ? nullptr : &*found;
}

bool unwritten_chunk(const PrefixNode& node) { return !node.on_disk && node.exactness.tokens > node.begin; }

}  // namespace

DiskCache::DiskCache(Runner& runner, MemoryCache& memory, const DiskPlan& plan)
    : runner_(runner), memory_(memory), tier_(plan.folder, plan.budget_bytes) {
  memory.set_lower_tier(this);
}

void DiskCache::load(const Digest& root, std::span<const Token> tokens, int resumable) {
  PrefixTree::Match known = memory_.tree().find(root, tokens, true);
  known.path.resize(known.length / kChunkTokens);
  const int in_memory = static_cast<int>(known.path.size()) * kChunkTokens;
  const Found found = search(root, tokens, in_memory, resumable);
  if (found.chunks.empty() && !found.state) return;
  if (!memory_.make_room(static_cast<int>(found.chunks.size()), known.path.empty() ? nullptr : known.path.back()))
    return;

  const std::vector<int32_t> loaded = read_chunks(found.chunks);
  std::vector<int32_t> chunks;
  for (const PrefixNode* node : known.path) chunks.push_back(node->chunk);
  chunks.insert(chunks.end(), loaded.begin(), loaded.end());
  const int length = loaded.empty() ? in_memory : found.chunks[loaded.size() - 1].end;
  const PrefixTree::Match text = memory_.insert(root, tokens.first(length), chunks, {length});
  for (const int32_t chunk : loaded) {
    if (PrefixNode* node = memory_.tree().node_of(chunk)) node->on_disk = true;
    runner_.allocator().release(chunk);
  }
  if (found.state && found.state->end <= text.length)
    read_state(*found.state, *text.path[(found.state->end - 1) / kChunkTokens]);
}

// Names are all that the folder knows, so each entry is tried by hashing as many of our tokens as it has.
DiskCache::Found DiskCache::search(const Digest& root, std::span<const Token> tokens, int in_memory, int resumable) {
  const bool stateful = runner_.stateful();
  std::vector<DiskKey> chain;
  Found best;
  size_t best_full_chunks = 0;
  Digest parent = root;
  for (int begin = 0; begin < std::ssize(tokens); begin += kChunkTokens) {
    const int end = std::min(begin + kChunkTokens, static_cast<int>(tokens.size()));
    std::vector<DiskKey> keys = end > std::min(in_memory, resumable) ? tier_.list(parent) : std::vector<DiskKey>();
    std::erase_if(keys, [&](const DiskKey& key) {
      return key.end <= begin || key.end > end ||
             key.name != chunk_name(parent, tokens.subspan(begin, key.end - begin));
    });
    const auto chunk_to = [&](int length) {
      const auto found = std::ranges::find_if(
          keys, [&](const DiskKey& key) { return key.part == DiskKey::Part::chunk && key.end >= length; });
      return found == keys.end() ? std::vector<DiskKey>() : std::vector{*found};
    };
    for (const DiskKey& key : keys) {
      if (key.end <= resumable || stateful != (key.part == DiskKey::Part::state)) continue;
      std::vector<DiskKey> last = begin < in_memory ? std::vector<DiskKey>() : chunk_to(key.end);
      if (begin >= in_memory && last.empty()) continue;
      best = {std::move(last), stateful ? std::optional(key) : std::nullopt};
      best_full_chunks = chain.size();
      resumable = key.end;
    }
    if (begin >= in_memory) {
      const std::vector<DiskKey> full = chunk_to(begin + kChunkTokens);
      if (full.empty()) break;
      chain.push_back(full.front());
    }
    parent = chunk_name(parent, tokens.subspan(begin, end - begin));
  }
  best.chunks.insert(best.chunks.begin(), chain.begin(), chain.begin() + static_cast<ptrdiff_t>(best_full_chunks));
  return best;
}

// Returns the chunks up to the first that fails.
std::vector<int32_t> DiskCache::read_chunks(std::span<const DiskKey> keys) {
  std::vector buffers(std::min(kReadsAhead, keys.size()), std::vector<std::byte>(runner_.kv().packed_bytes()));
  std::deque<std::future<bool>> reads;
  std::vector<int32_t> chunks;
  for (size_t asked = 0; chunks.size() < keys.size();) {
    for (; asked < keys.size() && reads.size() < buffers.size(); ++asked) {
      const std::span<std::byte> buffer = buffers[asked % buffers.size()];
      reads.push_back(std::async(std::launch::async, [this, buffer, key = keys[asked]] {
        return tier_.read(key, {&buffer, 1});
      }));
    }
    if (!reads.front().get()) break;
    reads.pop_front();
    chunks.push_back(runner_.kv().unpack(buffers[chunks.size() % buffers.size()]));
  }
  return chunks;
}

void DiskCache::read_state(const DiskKey& key, PrefixNode& owner) {
  const std::optional<int> slot = memory_.take_slot();
  if (!slot) return;
  if (tier_.read(key, runner_.slot_parts(*slot))) {
    owner.states.push_back({key.end, *slot, memory_.tree().now(), true});
  } else {
    memory_.give_back(*slot);
  }
}

// The folder loses a text from its end, so the last chunk that is still there vouches for those before it; unless the
// first is gone, as after `cache clear`.
void DiskCache::notice_losses(const PrefixTree::Match& text) {
  const auto lost = [&](const PrefixNode& node) {
    return node.on_disk && tier_.lacks(key_of(node, node.exactness.tokens, DiskKey::Part::chunk));
  };
  const bool cleared = !text.path.empty() && lost(*text.path.front());
  for (size_t i = text.path.size(); i-- > 0;) {
    PrefixNode& node = *text.path[i];
    for (SavedState& state : node.states)
      state.on_disk = state.on_disk && !tier_.lacks(key_of(node, state.length, DiskKey::Part::state));
    node.on_disk = node.on_disk && !lost(node);
    if (node.on_disk && !cleared) return;
  }
}

void DiskCache::remember(const PrefixTree::Match& text) {
  notice_losses(text);
  std::vector<DiskKey> used;
  for (PrefixNode* node : text.path) {
    if (node->on_disk) used.push_back(key_of(*node, node->exactness.tokens, DiskKey::Part::chunk));
    for (const SavedState& state : node->states) {
      if (state.on_disk && state.used_at == memory_.tree().now())
        used.push_back(key_of(*node, state.length, DiskKey::Part::state));
    }
    if ((unwritten_chunk(*node) || unwritten_state(*node) != nullptr) && queued_.insert(node->chunk).second)
      unwritten_.push_back(node->chunk);
  }
  tier_.touch(std::move(used));
}

bool DiskCache::write_next() {
  for (; !unwritten_.empty() && tier_.ready_to_write(); unwritten_.pop_front()) {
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
  auto bytes = std::make_shared<std::vector<std::byte>>();
  for (const std::span<std::byte> part : runner_.slot_parts(state.slot))
    bytes->insert(bytes->end(), part.begin(), part.end());
  tier_.write(key_of(owner, state.length, DiskKey::Part::state), std::move(bytes));
  state.on_disk = true;
}

void DiskCache::save_chunk(PrefixNode& node) {
  if (!unwritten_chunk(node)) return;
  write_chunk(node, node.exactness.tokens);
  node.on_disk = true;
}

void DiskCache::write_chunk(const PrefixNode& node, int end) {
  tier_.write(key_of(node, end, DiskKey::Part::chunk),
              std::make_shared<std::vector<std::byte>>(runner_.kv().pack(node.chunk)));
}

void DiskCache::flush() {
  do {
    while (write_next()) {
    }
    tier_.flush();
  } while (has_work());
}

}  // namespace tidepool
