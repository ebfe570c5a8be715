#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/ops.h"

namespace tidepool {
namespace cpu {
namespace {

void index_one_head(CpuIsa isa, const AttentionShape& shape, int kv_head, const std::byte* pages, uint8_t* index) {
  const size_t head = kv_head;
  TIDEPOOL_KERNEL(isa, index_head)
  (shape, pages + head * kChunkPages * shape.page_bytes(), index + head * head_index(shape).bytes());
}

}  // namespace

void index_keys(Context& context, const IndexKeysArgs& args) {
  context.threads.for_each(args.layer_count, [&](int layer, int /*thread*/) {
    const auto& [shape, offset, index] = args.layers[layer];
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head)
      index_one_head(context.isa, shape, kv_head, args.chunk + offset, index + args.id * chunk_index_bytes(shape));
  });
}

}  // namespace cpu

void index_keys_on_host(const AttentionShape& shape, const std::byte* pages, uint8_t* index) {
  static const CpuIsa isa = cpu::best_isa_up_to(CpuIsa::avx512);
  for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) cpu::index_one_head(isa, shape, kv_head, pages, index);
}

}  // namespace tidepool
