#pragma once

#include <memory>

#include "device/cuda/context.cuh"
#include "device/device.h"

namespace tidepool::cuda {

size_t attention_workspace_bytes(const OpLimits& limits);

// The ops of an attention layer. The context's workspace is reserved before this is constructed.
class Attention {
 public:
  Attention(Context& context, const OpLimits& limits);
  ~Attention();

  void append(const AppendArgs& args);
  void choose_pages(const ChooseArgs& args);
  void fetch_pages(const FetchArgs& args);
  void attend(const AttendArgs& args);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tidepool::cuda
