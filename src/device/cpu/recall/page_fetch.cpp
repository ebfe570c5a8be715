#include <algorithm>
#include <atomic>
#include <cstring>

#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/ops.h"

namespace tidepool::cpu {
namespace {

// One KV head's share of the pool, for the length of one fetch.
class HeadPool {
 public:
  HeadPool(const FetchArgs& args, int kv_head)
      : pool_(args.pool),
        kv_head_(kv_head),
        page_bytes_(args.kv.shape.page_bytes()),
        owners_(pool_.owners + static_cast<size_t>(kv_head) * pool_.slots),
        used_at_(pool_.used_at + static_cast<size_t>(kv_head) * pool_.slots),
        now_(++pool_.clocks[kv_head]) {}

  // The page's copy, which then stays for this step, or null.
  const std::byte* find(int32_t page) {
    const int32_t slot = slot_of(page);
    if (slot < 0 || owners_[slot] != page) return nullptr;
    used_at_[slot] = now_;
    return data(slot);
  }

  // Returns the new copy, or null if this step needs every slot.
  const std::byte* admit(int32_t page, const std::byte* backing) {
    if (full_) return nullptr;
    const uint32_t* oldest =
        std::min_element(used_at_, used_at_ + pool_.slots, [&](uint32_t a, uint32_t b) { return now_ - a > now_ - b; });
    full_ = *oldest == now_;
    if (full_) return nullptr;
    const auto slot = static_cast<int32_t>(oldest - used_at_);
    std::memcpy(data(slot), backing, page_bytes_);
    owners_[slot] = page;
    slot_of(page) = slot;
    return find(page);
  }

  // True the first time in this step that it is asked about a page which found no slot.
  bool first_refusal(int32_t page) {
    const int32_t mark = -2 - static_cast<int32_t>(now_ & 0x3fffffff);
    return std::exchange(slot_of(page), mark) != mark;
  }

 private:
  int32_t& slot_of(int32_t page) const {
    return pool_.slot_of[static_cast<size_t>(page / kChunkPages) * pool_.slot_of_stride + kv_head_ * kChunkPages +
                         page % kChunkPages];
  }
  std::byte* data(int slot) const {
    return pool_.pages + (static_cast<size_t>(kv_head_) * pool_.slots + slot) * page_bytes_;
  }

  const PoolLayer& pool_;
  int kv_head_;
  size_t page_bytes_;
  int32_t* owners_;
  uint32_t* used_at_;
  uint32_t now_;
  bool full_ = false;
};

// Calls visit(address, page number, whether the backing is on the host) for all that the batch chose in one KV head.
template <typename Visit>
void for_each_chosen(const FetchArgs& args, int kv_head, const Visit& visit) {
  for (int row = 0; row < args.batch.generated_rows; ++row) {
    const int sequence = args.batch.spans[args.batch.rows[row].span].sequence;
    const size_t list = static_cast<size_t>(row) * args.kv.shape.kv_heads + kv_head;
    for (size_t i = list * args.choice.capacity, end = i + args.choice.counts[list]; i < end; ++i) {
      const int page = args.choice.pages[i];
      const int32_t chunk = chunk_id(args.kv, sequence, page);
      args.choice.addresses[i] = page_backing(args.kv, sequence, kv_head, page);
      visit(args.choice.addresses[i], chunk * kChunkPages + page % kChunkPages,
            args.kv.tables.backings[chunk].location != Location::device);
    }
  }
}

PoolCounters fetch_head(const FetchArgs& args, int kv_head) {
  PoolCounters counted{};
  if (args.pool.slots == 0) {
    for_each_chosen(args, kv_head, [&](const std::byte*& /*address*/, int32_t /*page*/, bool on_host) {
      ++counted.chosen;
      counted.missed += on_host ? 1 : 0;
    });
    return counted;
  }
  HeadPool pool(args, kv_head);
  // Hits are marked first, so that no miss evicts one.
  for_each_chosen(args, kv_head, [&](const std::byte*& /*address*/, int32_t page, bool on_host) {
    ++counted.chosen;
    if (on_host) pool.find(page);
  });
  for_each_chosen(args, kv_head, [&](const std::byte*& address, int32_t page, bool on_host) {
    if (!on_host) return;
    const std::byte* copy = pool.find(page);
    if (copy == nullptr) {
      copy = pool.admit(page, address);
      if (copy != nullptr || pool.first_refusal(page)) ++counted.missed;
    }
    if (copy != nullptr) address = copy;
  });
  return counted;
}

}  // namespace

void fetch_pages(Context& context, const FetchArgs& args) {
  context.threads.for_each(args.kv.shape.kv_heads, [&](int kv_head, int /*thread*/) {
    const PoolCounters counted = fetch_head(args, kv_head);
    if (args.pool.counters == nullptr) return;
    std::atomic_ref(args.pool.counters->chosen) += counted.chosen;
    std::atomic_ref(args.pool.counters->missed) += counted.missed;
  });
}

}  // namespace tidepool::cpu
