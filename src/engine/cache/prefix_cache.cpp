#include "engine/cache/prefix_cache.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "engine/cache/fingerprint.h"
#include "engine/cache/save_points.h"

namespace tidepool {
namespace {

constexpr int kSaveGranule = 4096;

// At this distance, states take a quarter of the memory of the chunks between them.
int save_interval(Runner& runner) {
  const size_t tokens = 4 * runner.state_bytes() / runner.kv().chunk_bytes() * kChunkTokens;
  return round_up(std::max(1, static_cast<int>(tokens)), kSaveGranule);
}

}  // namespace

PrefixCache::PrefixCache(Runner& runner, const Plan& plan, const Wakeup& wakeup)
    : runner_(runner),
      plan_(plan),
      memory_(runner, wakeup),
      index_loader_(runner.kv(), wakeup),
      save_interval_(save_interval(runner)) {
  if (!plan.disk) return;
  disk_.emplace(runner, memory_, *plan.disk, wakeup);
  fingerprint_ = fingerprint(runner.model(), plan, runner.state_bytes());
}

// An approximate prefill gives other bytes for the same text, so its chunks have a tree of their own.
Digest PrefixCache::root_for(const Request& request) const {
  const Digest exact = sha256({std::as_bytes(std::span(fingerprint_)), std::as_bytes(std::span(request.cache_salt))});
  const auto& [mode, exact_tokens, sparsity] = plan_.limits.kv.prefill;
  if (mode == Prefill::exact || request.exact_prefill) return exact;
  const std::string settings = fmt::format("{} {} {} {} {} {}", name_of(mode), exact_tokens, sparsity.recent_chunks,
                                           sparsity.alpha, sparsity.density, plan_.limits.kv.pins);
  return sha256({std::as_bytes(std::span(exact)), std::as_bytes(std::span(settings))});
}

// The last token is always computed, for its logits. A job that was preempted decodes its reply again from where it
// began to attend in part, so as to get the same keys.
std::span<const Token> PrefixCache::wanted(const Job& job) const {
  if (!job.request.read_cache) return {};
  const int exact_rows = std::max(job.prompt_tokens, job.dense_length);
  return std::span(job.tokens).first(std::min<size_t>(job.tokens.size() - 1, exact_rows));
}

// Blended chunks were repaired for another question, so they are blended again and not taken as a prefix.
PrefixTree::Match PrefixCache::find(const Job& job) {
  return memory_.tree().find(job.root, wanted(job), job.request.exact_only || plan_.limits.moves_text);
}

SavedState* PrefixCache::cut_to_resume_point(PrefixTree::Match& match) {
  return runner_.stateful() ? memory_.tree().cut_to_state(match) : nullptr;
}

// Only what clients ask for passes the cache's time.
void PrefixCache::attach(Job& job) {
  if (!job.background && !job.started()) {
    memory_.tree().tick();
    memory_.tree().note_arrival(job.root, wanted(job));
  }
  if (disk_) {
    PrefixTree::Match in_memory = find(job);
    cut_to_resume_point(in_memory);
    if (in_memory.length < std::ssize(wanted(job)))
      disk_->begin_load(job.number, job.root, wanted(job), in_memory.length);
    job.loading = disk_->is_loading(job.number);
  }
  if (!job.loading) start(job);
}

void PrefixCache::end_load(Job& job) {
  if (std::exchange(job.loading, false) && disk_) disk_->end_load(job.number);
}

void PrefixCache::start(Job& job) {
  end_load(job);
  const PrefixTree::Match match = find(job);
  resume(job, match);
  if (runner_.stateful() && job.request.write_cache)
    job.save_points = choose_save_points(job.request, job.computed, match.length, save_interval_);
}

void PrefixCache::catch_up(Job& job) {
  if (job.loading && job.computed > 0) {  // it has its chunks, but not all of their index
    job.loading = !index_loader_.advance(job.sequence);
    return;
  }
  if (job.loading) {
    if (!disk_->is_loading(job.number)) start(job);
    return;
  }
  resume(job, find(job));
  std::erase_if(job.save_points, [&](int point) { return point <= job.computed; });
}

void PrefixCache::resume(Job& job, PrefixTree::Match match) {
  SavedState* state = cut_to_resume_point(match);
  if (match.length <= job.computed) return;
  std::vector<int32_t> chunks;
  for (const PrefixNode* node : match.path) chunks.push_back(node->chunk);
  if (state != nullptr) {
    state->used_at = memory_.tree().now();
    state->tentative &= job.background;
  }
  runner_.resume(job.sequence, chunks, match.length, state != nullptr ? std::optional(state->slot) : std::nullopt);
  memory_.tree().touch(match);
  job.loading = !index_loader_.advance(job.sequence);

  const Exactness found = match.path.back()->exactness;
  job.exactness = {.tokens = std::min(found.tokens, match.length), .moved = found.moved};
  job.computed = match.length;
  if (job.generated > 0) return;
  Reply& reply = job.reply;
  reply.cached_tokens = std::max(reply.cached_tokens, match.length - reply.prefill_tokens);
  (found.moved ? reply.moved_tokens : reply.reused_tokens) = match.length - job.exactness.tokens;
  if (const PrefillConfig& prefill = plan_.limits.kv.prefill; prefill.approximate() && !job.request.exact_prefill)
    reply.sparse_tokens = std::max(0, match.length - prefill.exact_tokens);
}

int PrefixCache::cached_tokens(const Job& job) {
  PrefixTree::Match match = find(job);
  cut_to_resume_point(match);
  return match.length;
}

int PrefixCache::shared_chunks(const Job& job) {
  PrefixTree::Match match = find(job);
  cut_to_resume_point(match);
  match.path.resize(match.length / kChunkTokens);
  return static_cast<int>(std::ranges::count_if(
      match.path, [&](const PrefixNode* node) { return runner_.allocator().in_use(node->chunk); }));
}

// A reply decoded under partial attention has other keys than a prefill of the same text gives.
int PrefixCache::reusable_tokens(const Job& job) const {
  if (plan_.reuse.reuse_replies || job.reply.partial_steps == 0) return job.computed;
  return std::min(job.computed, std::max(job.exactness.tokens, job.prompt_tokens));
}

PrefixTree::Match PrefixCache::enter(const Job& job, int length) {
  return memory_.insert(job.root, std::span(job.tokens).first(length), runner_.allocator().chunks(job.sequence),
                        job.exactness);
}

void PrefixCache::enter_full_chunks(const Job& job) {
  if (job.request.write_cache) enter(job, reusable_tokens(job) / kChunkTokens * kChunkTokens);
}

void PrefixCache::enter_all(const Job& job) {
  if (!job.request.write_cache) return;
  if (DraftModel* drafter = runner_.drafter()) drafter->catch_up(job.sequence);
  const PrefixTree::Match text = enter(job, reusable_tokens(job));
  if (runner_.stateful() && text.length == job.computed && job.computed > 0) save_state(job, *text.path.back());
  if (disk_) disk_->remember(text);
}

// A background job guesses how a reply will be sent back. A preempted one is sure to resume where it stopped.
void PrefixCache::save_state(const Job& job, PrefixNode& owner) {
  SavedState state{.length = job.computed,
                   .used_at = memory_.tree().now(),
                   .tentative = job.background || (job.finish && job.generated > 0)};
  if (SavedState* known = owner.state_at(state.length)) {
    known->used_at = state.used_at;
    known->tentative &= state.tentative;
  } else if (const std::optional<int> slot = memory_.take_slot({.owner = &owner, .state = state})) {
    state.slot = *slot;
    runner_.save_state(job.sequence, state.slot);
    memory_.tree().add_state(owner, state);
  }
}

void PrefixCache::describe(CacheStatus& status) {
  const KvConfig& kv = plan_.limits.kv;
  const ChunkAllocator& allocator = runner_.allocator();
  const size_t on_host = kv.paged() ? kv.chunks() - allocator.free_chunks() : 0;
  status.live_tokens = kv.chunks() * kChunkTokens;
  status.used_tokens = allocator.used_chunks() * kChunkTokens;
  status.cached_tokens = memory_.tree().tokens();
  status.checkpoints = memory_.saved_states();
  const size_t chunk_bytes = kv.pages_index() ? runner_.kv().packed_bytes() : runner_.kv().chunk_bytes();
  status.host_bytes = on_host * chunk_bytes + status.checkpoints * runner_.state_bytes();
  status.disk_bytes = disk_ ? disk_->stored_bytes() : 0;
  status.evictions = memory_.evictions();
}

}  // namespace tidepool
