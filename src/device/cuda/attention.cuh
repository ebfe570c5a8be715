#pragma once

#include <memory>

#include "device/cuda/context.cuh"
#include "device/device.h"

namespace tidepool::cuda {

size_t attention_workspace_bytes(const OpLimits& limits);

// A second stream, on which history comes from the host while the first one computes.
class CopyLane {
 public:
  CopyLane();

  cudaStream_t stream() const { return stream_.get(); }
  // Later work on one stream waits for what the other has been given so far.
  void wait_for(cudaStream_t other) const { order(other, stream()); }
  void hold_back(cudaStream_t other) const { order(stream(), other); }

 private:
  void order(cudaStream_t first, cudaStream_t second) const;

  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> event_{nullptr, cudaEventDestroy};
};

// The ops of an attention layer. The context's workspace is reserved before this is constructed.
class Attention {
 public:
  Attention(Context& context, const OpLimits& limits) : context_(context), limits_(limits) {}

  void append(const AppendArgs& args);
  void choose_pages(const ChooseArgs& args);
  void fetch_pages(const FetchArgs& args);
  void choose_blocks(const ChooseBlocksArgs& args);
  void attend(const AttendArgs& args);

  // What each op takes of the workspace.
  static size_t choose_bytes(const AttentionShape& shape, const OpLimits& limits);
  static size_t fetch_bytes(const AttentionShape& shape, const OpLimits& limits);
  static size_t blocks_bytes(const AttentionShape& shape, const OpLimits& limits);
  static size_t generated_bytes(const AttentionShape& shape, const OpLimits& limits);
  static size_t prompt_bytes(const AttentionShape& shape, const OpLimits& limits);

 private:
  void attend_generated(const AttendArgs& args);
  void attend_prompt(const AttendArgs& args, const PromptRun& run);

  Context& context_;
  OpLimits limits_;
  CopyLane copies_;
};

}  // namespace tidepool::cuda
