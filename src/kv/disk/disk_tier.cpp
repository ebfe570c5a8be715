#include "kv/disk/disk_tier.h"

#include <algorithm>
#include <utility>

#include "kv/prefix/prefix_tree.h"

namespace tidepool {
namespace {

using Part = DiskKey::Part;

constexpr size_t kReaders = 4;

// It follows the text's full chunks as far as they go, and then steps back to the last place to resume from.
DiskTier::Found search_in(const disk::DiskStore& store, const DiskTier::Query& query) {
  const std::span<const Token> tokens = query.tokens;
  std::vector<DiskKey> chain;
  const auto parent = [&] { return chain.empty() ? query.root : chain.back().name; };
  for (int end = kChunkTokens; end <= std::ssize(tokens); end += kChunkTokens) {
    const Digest name = chunk_name(parent(), tokens.subspan(end - kChunkTokens, kChunkTokens));
    const DiskKey key{.parent = parent(), .name = name, .end = end};
    if (end > query.in_memory && !store.contains(key)) break;
    chain.push_back(key);
  }

  for (int begin = static_cast<int>(chain.size()) * kChunkTokens; begin + kChunkTokens > query.resumable;) {
    const auto rest = tokens.subspan(begin);
    const std::vector<DiskKey> keys =
        store.entries_within(parent(), begin, rest.first(std::min<size_t>(kChunkTokens, rest.size())));
    std::optional<DiskKey> chunk;  // the shortest that reaches as far as `key`
    for (const DiskKey& key : keys) {
      if (key.part == Part::chunk) chunk = key;
      const bool has_chunk = chunk || begin < query.in_memory;
      if (key.end <= query.resumable || query.stateful != (key.part == Part::state) || !has_chunk) continue;
      if (begin >= query.in_memory) chain.push_back(*chunk);
      const auto known = std::min<ptrdiff_t>(query.in_memory / kChunkTokens, std::ssize(chain));
      return {.chunks = {chain.begin() + known, chain.end()},
              .state = query.stateful ? std::optional(key) : std::nullopt};
    }
    if (chain.empty()) break;
    chain.pop_back();
    begin -= kChunkTokens;
  }
  return {};
}

}  // namespace

DiskTier::DiskTier(const std::filesystem::path& folder, size_t budget_bytes, const std::function<void()>& on_done)
    : store_(folder, budget_bytes), writer_(1, on_done), readers_(kReaders, on_done), searcher_(1, on_done) {
  writer_.submit([this] { store_.take_stock(); });
}

DiskTier::~DiskTier() {
  try {
    flush();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next process trims the folder
  }
}

std::future<DiskTier::Found> DiskTier::search(Query query) {
  return searcher_.submit([this, asked = std::move(query)] { return search_in(store_, asked); });
}

std::future<bool> DiskTier::read(const DiskKey& key, std::function<bool(size_t)> expects,
                                 std::function<void(std::span<const std::byte>)> take) {
  return readers_.submit([this, key, is_expected = std::move(expects), taker = std::move(take)] {
    std::vector<std::byte> payload;
    std::span<std::byte> whole;
    const bool intact = store_.read(key, [&](size_t bytes) {
      if (is_expected(bytes)) payload.resize(bytes);
      return disk::Parts(&(whole = payload), 1);
    });
    if (intact) taker(whole);
    return intact;
  });
}

std::future<bool> DiskTier::read_into(const DiskKey& key, Borrowed place) {
  return readers_.submit([this, key, into = std::move(place)] {
    return store_.read(key, [&](size_t /*bytes*/) { return disk::Parts(into.parts); });
  });
}

void DiskTier::write(const DiskKey& key, std::vector<std::byte> bytes) {
  const std::span<std::byte> whole = bytes;
  queued_bytes_ += whole.size();
  std::shared_ptr<void> loan(nullptr, [this, owned = std::move(bytes)](void*) { queued_bytes_ -= owned.size(); });
  write_from(key, {.parts = {whole}, .loan = std::move(loan)});
}

void DiskTier::write_from(const DiskKey& key, Borrowed payload) {
  writer_.submit([this, key, from = std::move(payload)] { store_.write(key, from.parts); });
}

void DiskTier::write_made(const DiskKey& key, std::function<std::vector<std::byte>()> make) {
  writer_.submit([this, key, maker = std::move(make)] {
    std::vector<std::byte> payload = maker();
    const std::span<std::byte> whole = payload;
    store_.write(key, {&whole, 1});
  });
}

void DiskTier::flush() {
  writer_.submit([this] { store_.settle(); }).wait();
}

std::future<std::vector<size_t>> DiskTier::touch(std::vector<DiskKey> keys) {
  return writer_.submit([this, used = std::move(keys)] { return store_.touch(used); });
}

}  // namespace tidepool
