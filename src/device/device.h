#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/attention_ops.h"
#include "device/buffer.h"
#include "device/dense_ops.h"
#include "device/draft_ops.h"
#include "device/expert_ops.h"
#include "device/reuse_ops.h"
#include "device/row_ops.h"
#include "device/sparse_ops.h"

namespace tidepool {

class Backend;

inline constexpr int kPrefetchLanes = 2;

// The largest step that a device will be asked to run, from which it sizes its workspace.
struct OpLimits {
  int rows = 0;
  int generated_rows = 0;
  int sampled_rows = 0;
  int context = 0;  // tokens of one sequence
  int vocabulary = 0;
  bool paged = false;                  // some chunks may be on the host
  bool sparse = false;                 // some prompts may be
  std::vector<MatrixSource> matrices;  // shapes and types only
  std::vector<AttentionShape> attention;
  std::vector<DeltaShape> delta;
  std::vector<ExpertsShape> experts;
};

struct StridedCopy {
  std::byte* to = nullptr;
  size_t to_stride = 0;
  const std::byte* from = nullptr;
  size_t from_stride = 0;
  size_t rows = 0;
  size_t row_bytes = 0;
};

// The op interface. Work runs in the order of the calls, perhaps after they return. Ops allocate no device memory. Only
// sparse prefill and pageable backings make one wait for the device, and such a step cannot be replayed.
class Device {
 public:
  virtual ~Device() = default;

  virtual const Backend& backend() const = 0;
  virtual std::string name() const = 0;

  // Contents start undefined. Both throw Error when memory runs out.
  virtual Buffer allocate(size_t bytes) = 0;
  // Pinned where that is possible, which is slow, so any thread may call it.
  virtual Buffer allocate_host(size_t bytes) = 0;

  // If `place` is given, the matrix lies in the matrix_bytes() there, which the caller may move away and back.
  virtual std::unique_ptr<Matrix> load_matrix(const MatrixSource& source, std::byte* place) = 0;
  std::unique_ptr<Matrix> load_matrix(const MatrixSource& source) { return load_matrix(source, nullptr); }
  virtual std::unique_ptr<Experts> load_experts(const ExpertsSource& source, const ExpertSlots& slots) = 0;
  // Whether loaded weights may go on reading their sources. Such a device's ops have ended when they return.
  virtual bool reads_sources() const = 0;

  // Takes the workspace. Call it before the first op.
  virtual void reserve(const OpLimits& limits) = 0;

  // Between any two kinds of memory. Ordinary host memory may be reused as soon as a copy from it returns.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  // The same for evenly spaced rows. Those of each side lie within one allocation.
  virtual void copy_strided(const StridedCopy& args) {
    for (size_t row = 0; row < args.rows; ++row)
      copy(args.to + row * args.to_stride, args.from + row * args.from_stride, args.row_bytes);
  }
  // A copy for any thread. It runs beside the ops, in no order with them, and has ended when it returns.
  virtual void copy_aside(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
  virtual void fill(void* to, uint8_t byte, size_t bytes) = 0;
  virtual void synchronize() = 0;
  // Whether that would wait.
  virtual bool busy() { return false; }
  // The host can wait for the work before the latest mark, while later work goes on.
  virtual void mark() {}
  virtual void await_mark() {}

  // A copy that follows the ops so far and runs beside later ones, until they await its lane. Neither can be replayed.
  virtual void prefetch(int /*lane*/, void* to, const void* from, size_t bytes) { copy(to, from, bytes); }
  virtual void await_prefetch(int /*lane*/) {}

  // Runs the ops that `enqueue` calls. A device may record them the first time that it meets `key` and replay them
  // afterwards, so one key must always stand for the same calls.
  virtual void replay(uint64_t key, const std::function<void()>& enqueue) = 0;
  // Frees the keys for other calls.
  virtual void forget_replays() = 0;

  virtual void embed(const EmbedArgs& args) = 0;
  virtual void gather(const GatherArgs& args) = 0;
  virtual void matmul(const MatmulArgs& args) = 0;
  // A gated product, and one with no norm that reads its outputs. Those need not be left in gated.out.
  virtual void feed_forward(const MatmulArgs& gated, const MatmulArgs& down) {
    matmul(gated);
    matmul(down);
  }
  virtual void mix_experts(const ExpertsArgs& args) = 0;
  virtual void gated_delta(const DeltaArgs& args) = 0;
  virtual void mask_logits(const MaskArgs& args) = 0;
  virtual void sample(const SampleArgs& args) = 0;
  virtual void next_row(const NextRowArgs& args) = 0;

  virtual void normalize(const NormArgs& args) = 0;
  virtual void gate(const GateArgs& args) = 0;
  virtual void cap(const CapArgs& args) = 0;
  virtual void scale(const ScaleArgs& args) = 0;
  virtual void resize_rows(const ResizeArgs& args) = 0;

  virtual void append(const AppendArgs& args) = 0;
  virtual void index_keys(const IndexKeysArgs& args) = 0;
  virtual void choose_pages(const ChooseArgs& args) = 0;
  virtual void fetch_pages(const FetchArgs& args) = 0;
  virtual void choose_blocks(const ChooseBlocksArgs& args) = 0;
  virtual void attend(const AttendArgs& args) = 0;

  virtual void summarize(const SummarizeArgs& args) = 0;
  virtual void score_chunks(const ScoreChunksArgs& args) = 0;
  virtual void read_rows(const ReadRowsArgs& args) = 0;
  virtual void weigh_tokens(const WeighArgs& args) = 0;

  virtual void accept_rows(const AcceptRowsArgs& args) = 0;
  virtual void accept_delta(const AcceptDeltaArgs& args) = 0;
  virtual void parent_rows(const ParentRowsArgs& args) = 0;
  virtual void top_tokens(const TopTokensArgs& args) = 0;

  // Bytes per second at which this device reads its memory, measured now: the limit of decoding.
  virtual double measure_read_bandwidth() = 0;
  // The energy that it has used so far, for all programs, if it has a meter. That moves about ten times a second.
  virtual std::optional<double> read_joules() { return std::nullopt; }
};

}  // namespace tidepool
