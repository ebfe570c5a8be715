#pragma once

#include <algorithm>
#include <span>

#include "base/thread_pool.h"
#include "device/backend.h"

// The CPU's ops. A row's result never depends on the other rows of the batch or on the number of threads.
namespace tidepool::cpu {

struct Context {
  ThreadPool threads;
  CpuIsa isa;
  Buffer workspace;  // each op may use all of it
};

size_t dense_workspace_bytes(const OpLimits& limits, int threads);  // the most that any dense op needs
size_t experts_workspace_bytes(const OpLimits& limits);             // beside that
// Experts run in waves of at most so many rows in all. That has room for any one expert, and for all of one row's.
inline int expert_wave_rows(const Routing& routing, int rows) { return std::max(rows, routing.used + 1); }
size_t delta_workspace_bytes(const OpLimits& limits, int threads);
size_t sample_workspace_bytes(const OpLimits& limits, int threads);
std::unique_ptr<Matrix> load_matrix(Context& context, MatrixSource source, std::byte* place = nullptr);
std::unique_ptr<Experts> load_experts(Context& context, const ExpertsSource& source);
size_t matrix_bytes(const MatrixSource& source);
void embed(Context& context, const EmbedArgs& args);
void matmul(Context& context, const MatmulArgs& args);
// Products that do not read each other's outputs, as one loop for the threads.
void matmuls(Context& context, std::span<const MatmulArgs> each);
void mix_experts(Context& context, const ExpertsArgs& args);
void gated_delta(Context& context, const DeltaArgs& args);
void mask_logits(const MaskArgs& args);
void sample(Context& context, const SampleArgs& args);
double measure_read_bandwidth(Context& context);

void normalize(Context& context, const NormArgs& args);
void gate(Context& context, const GateArgs& args);
void cap(Context& context, const CapArgs& args);
void scale(const ScaleArgs& args);
void resize_rows(const ResizeArgs& args);

size_t attention_workspace_bytes(const OpLimits& limits, int threads);
size_t choice_workspace_bytes(const AttentionShape& shape, int context);
size_t block_workspace_bytes(int context, int threads);
void append(Context& context, const AppendArgs& args);
void choose_pages(Context& context, const ChooseArgs& args);
void fetch_pages(Context& context, const FetchArgs& args);
void choose_blocks(Context& context, const ChooseBlocksArgs& args);
void attend(Context& context, const AttendArgs& args);

void index_keys(Context& context, const IndexKeysArgs& args);
void summarize(Context& context, const SummarizeArgs& args);
void score_chunks(Context& context, const ScoreChunksArgs& args);
void read_rows(Context& context, const ReadRowsArgs& args);
void weigh_tokens(Context& context, const WeighArgs& args);

void accept_rows(const AcceptRowsArgs& args);
void accept_delta(Context& context, const AcceptDeltaArgs& args);
void parent_rows(const ParentRowsArgs& args);
void top_tokens(Context& context, const TopTokensArgs& args);

// Untouched pages cost nothing, and large buffers ask for huge pages.
Buffer allocate(size_t bytes, Location location = Location::device);

}  // namespace tidepool::cpu
