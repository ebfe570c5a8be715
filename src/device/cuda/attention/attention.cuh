#pragma once

#include <optional>
#include <span>

#include "device/cuda/recall/page_stager.cuh"
#include "device/cuda/runtime/copy_lane.cuh"
#include "device/device.h"

namespace tidepool::cuda {

size_t attention_workspace_bytes(const OpLimits& limits);

// The ops of an attention layer. The context's workspace is reserved before this is constructed.
class Attention {
 public:
  Attention(Context& context, const OpLimits& limits);

  void append(const AppendArgs& args);
  void choose_pages(const ChooseArgs& args);
  void fetch_pages(FetchArgs args);
  void choose_blocks(const ChooseBlocksArgs& args);
  void attend(const AttendArgs& args);

  // What each op takes of the workspace.
  static size_t choose_bytes(const AttentionShape& shape, const OpLimits& limits);
  static size_t fetch_bytes(const AttentionShape& shape, const OpLimits& limits);
  static size_t blocks_bytes(const AttentionShape& shape, const OpLimits& limits);
  static size_t decode_bytes(const AttentionShape& shape, const OpLimits& limits);
  static size_t prefill_bytes(const AttentionShape& shape, const OpLimits& limits);

 private:
  // What attend() must know of a fetch from pageable memory.
  struct PageableFetch {
    std::span<const std::byte> pool;
    bool left_none = false;  // on the host
  };

  static bool fetches_while_attending(const KvLayer& kv, const Batch& batch, const PageChoice& choice);
  void attend_decode(AttendArgs args);
  void attend_prefill(const AttendArgs& args, const PromptRun& run);

  Context& context_;
  OpLimits limits_;
  CopyLane copies_;
  std::optional<PageStager> stager_;  // if chunks may be on the host
  PageableFetch last_fetch_;
};

}  // namespace tidepool::cuda
