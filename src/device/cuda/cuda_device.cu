#include <algorithm>
#include <climits>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "device/backend.h"
#include "device/cuda/attention/attention.cuh"
#include "device/cuda/dense.cuh"
#include "device/cuda/experts/experts.cuh"
#include "device/cuda/matmul/matmul.cuh"
#include "device/cuda/matmul/matrix.cuh"
#include "device/cuda/recall/reuse.cuh"
#include "device/cuda/runtime/context.cuh"
#include "device/cuda/runtime/energy.cuh"
#include "device/cuda/runtime/graph_cache.cuh"
#include "device/cuda/runtime/host_memory.cuh"
#include "device/cuda/runtime/persistent_kernel.cuh"
#include "device/cuda/sampling/drafts.cuh"

namespace tidepool::cuda {
namespace {

bool is_on_card(const void* address) {
  cudaPointerAttributes attributes{};
  TIDEPOOL_CUDA_CHECK(cudaPointerGetAttributes(&attributes, address));
  return attributes.type == cudaMemoryTypeDevice;
}

class CudaDevice final : public Device {
 public:
  CudaDevice(const Backend& backend, const DeviceOptions& options)
      : backend_(backend),
        context_(options.name.ordinal, options.sm_count, options.precision, options.threads),
        host_memory_(options.name.ordinal, options.max_pinned_bytes),
        uses_persistent_kernel_(options.persistent_kernel.value_or(!context_.starts_kernels_early())) {}
  ~CudaDevice() override { cudaStreamSynchronize(context_.stream()); }

  const Backend& backend() const override { return backend_; }
  std::string name() const override {
    cudaDeviceProp properties{};
    TIDEPOOL_CUDA_CHECK(cudaGetDeviceProperties(&properties, context_.ordinal()));
    return properties.name;
  }

  Buffer allocate(size_t bytes) override { return context().allocate(bytes); }
  Buffer allocate_host(size_t bytes) override { return host_memory_.allocate(bytes); }
  std::unique_ptr<Matrix> load_matrix(const MatrixSource& source, std::byte* place) override {
    return std::make_unique<PackedMatrix>(context(), source, place);
  }
  std::unique_ptr<Experts> load_experts(const ExpertsSource& source, const ExpertSlots& slots) override {
    return cuda::load_experts(context(), host_memory_, source, slots);
  }
  bool reads_sources() const override { return false; }

  void reserve(const OpLimits& limits) override {
    forget_replays();
    attention_.reset();
    context_.reserve_workspace(backend_.workspace_bytes({.precision = context_.precision()}, limits));
    if (!limits.attention.empty()) attention_.emplace(context_, limits);
  }

  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) TIDEPOOL_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context().stream()));
  }
  void copy_strided(const StridedCopy& args) override {
    constexpr size_t kMaxPitch = INT_MAX;
    if (std::max(args.to_stride, args.from_stride) > kMaxPitch) return Device::copy_strided(args);
    TIDEPOOL_CUDA_CHECK(cudaMemcpy2DAsync(args.to, args.to_stride, args.from, args.from_stride, args.row_bytes,
                                          args.rows, cudaMemcpyDefault, context().stream()));
  }
  // Within the host it keeps clear of the driver, whose locks would hold up launches.
  void copy_aside(void* to, const void* from, size_t bytes) override {
    TIDEPOOL_CUDA_CHECK(cudaSetDevice(context_.ordinal()));
    if (!is_on_card(to) && !is_on_card(from)) return Device::copy_aside(to, from, bytes);
    TIDEPOOL_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread));
    TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(cudaStreamPerThread));
  }
  void fill(void* to, uint8_t byte, size_t bytes) override {
    if (bytes > 0) TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(to, byte, bytes, context().stream()));
  }
  void synchronize() override { TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(context().stream())); }
  bool busy() override {
    const cudaError_t status = cudaStreamQuery(context().stream());
    if (status != cudaErrorNotReady) check(status, "cudaStreamQuery");
    return status == cudaErrorNotReady;
  }
  void mark() override { mark_.record(context().stream()); }
  void await_mark() override { mark_.wait(); }

  void prefetch(int lane, void* to, const void* from, size_t bytes) override {
    prefetches_.wait_for(context().stream());
    TIDEPOOL_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, prefetches_.stream()));
    prefetched_[lane].record(prefetches_.stream());
  }
  void await_prefetch(int lane) override { prefetched_[lane].hold_back(context().stream()); }

  void replay(uint64_t key, const std::function<void()>& enqueue) override {
    context();
    graphs_.launch(key, [&] { uses_persistent_kernel_ ? enqueue_joined(enqueue) : enqueue(); });
  }
  void forget_replays() override {
    context();
    graphs_.clear();
  }

  void embed(const EmbedArgs& args) override { cuda::embed(context(), args); }
  void gather(const GatherArgs& args) override { cuda::gather(context(), args); }
  void matmul(const MatmulArgs& args) override {
    if (!persistent_ || !persistent_->add(args)) cuda::matmul(context(), args);
  }
  void feed_forward(const MatmulArgs& gated, const MatmulArgs& down) override {
    gated.rows == 1 ? Device::feed_forward(gated, down) : cuda::feed_forward(context(), gated, down);
  }
  void mix_experts(const ExpertsArgs& args) override { cuda::mix_experts(context(), args); }
  void gated_delta(const DeltaArgs& args) override {
    if (!persistent_ || !persistent_->add(args)) cuda::gated_delta(context(), args);
  }
  void mask_logits(const MaskArgs& args) override { cuda::mask_logits(context(), args); }
  void sample(const SampleArgs& args) override { cuda::sample(context(), args); }
  void next_row(const NextRowArgs& args) override { cuda::next_row(context(), args); }

  void normalize(const NormArgs& args) override { cuda::normalize(context(), args); }
  void gate(const GateArgs& args) override { cuda::gate(context(), args); }
  void cap(const CapArgs& args) override { cuda::cap(context(), args); }
  void scale(const ScaleArgs& args) override { cuda::scale(context(), args); }
  void resize_rows(const ResizeArgs& args) override { cuda::resize_rows(context(), args); }

  void append(const AppendArgs& args) override { attention().append(args); }
  void choose_pages(const ChooseArgs& args) override { attention().choose_pages(args); }
  void fetch_pages(const FetchArgs& args) override { attention().fetch_pages(args); }
  void choose_blocks(const ChooseBlocksArgs& args) override { attention().choose_blocks(args); }
  void attend(const AttendArgs& args) override { attention().attend(args); }

  void index_keys(const IndexKeysArgs& args) override { cuda::index_keys(context(), args); }
  void summarize(const SummarizeArgs& args) override { cuda::summarize(context(), args); }
  void score_chunks(const ScoreChunksArgs& args) override { cuda::score_chunks(context(), args); }
  void read_rows(const ReadRowsArgs& args) override { cuda::read_rows(context(), args); }
  void weigh_tokens(const WeighArgs& args) override { cuda::weigh_tokens(context(), args); }

  void accept_rows(const AcceptRowsArgs& args) override { cuda::accept_rows(context(), args); }
  void accept_delta(const AcceptDeltaArgs& args) override { cuda::accept_delta(context(), args); }
  void parent_rows(const ParentRowsArgs& args) override { cuda::parent_rows(context(), args); }
  void top_tokens(const TopTokensArgs& args) override { cuda::top_tokens(context(), args); }

  double measure_read_bandwidth() override { return cuda::measure_read_bandwidth(context()); }
  std::optional<double> read_joules() override { return cuda::read_joules(context()); }

 private:
  // Ops are held back for a persistent kernel only here, where it is known when the last has come.
  void enqueue_joined(const std::function<void()>& enqueue) {
    persistent_.emplace(context_, barrier_counters_);
    try {
      enqueue();
      persistent_->flush();
    } catch (...) {
      persistent_.reset();
      throw;
    }
    persistent_.reset();
  }

  // For work that is to follow all so far. CUDA's current card belongs to the thread, which may be a new one or may
  // have used another device since.
  Context& context() {
    TIDEPOOL_CUDA_CHECK(cudaSetDevice(context_.ordinal()));
    if (persistent_) persistent_->flush();
    return context_;
  }
  Attention& attention() {
    TIDEPOOL_ASSERT(attention_.has_value());
    context();
    return *attention_;
  }

  const Backend& backend_;
  Context context_;
  HostMemory host_memory_;
  bool uses_persistent_kernel_;
  CopyLane prefetches_;
  Event prefetched_[kPrefetchLanes];
  Event mark_;
  Buffer barrier_counters_ = PersistentKernel::make_counters(context_);
  std::optional<PersistentKernel> persistent_;
  std::optional<Attention> attention_;
  GraphCache graphs_{context_.stream()};
};

// A step of 4,096 rows is long enough that streaming the history hides behind attending to it.
constexpr DeviceTraits kTraits{
    .name = "cuda", .noun = "GPU", .id = 1, .own_memory = true, .asynchronous = true, .prefill_rows = 4096};

class CudaBackend final : public Backend {
 public:
  CudaBackend() : Backend(kTraits) {}

  int device_count() const override {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    int driver = 0;
    if (status == cudaErrorInsufficientDriver && cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0)
      log_warning("the NVIDIA driver is too old for this build's CUDA {}; update it to use the GPU",
                  CUDART_VERSION / 1000);
    return status == cudaSuccess ? count : 0;
  }

  DeviceMemory read_memory(int ordinal) const override {
    const Context context(ordinal);
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    TIDEPOOL_CUDA_CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
    // The driver keeps a stack for every thread that the card can hold. The rest is its own and the graphs'.
    constexpr size_t kStackBytes = 1024;
    constexpr size_t kFixedBytes = size_t{432} << 20;
    const int threads = context.sm_count() * device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor, ordinal);
    return {.free_bytes = free_bytes, .context_bytes = kFixedBytes + threads * kStackBytes};
  }

  std::unique_ptr<Device> open(const DeviceOptions& options) const override {
    return std::make_unique<CudaDevice>(*this, options);
  }

  size_t matrix_bytes(const MatrixSource& source) const override { return cuda::matrix_bytes(source); }
  size_t expert_bytes(const ExpertSource& expert) const override { return cuda::expert_bytes(expert); }

  size_t workspace_bytes(const DeviceOptions& options, const OpLimits& limits) const override {
    return std::max({matmul_workspace_bytes(limits, options.precision), delta_workspace_bytes(limits),
                     sample_workspace_bytes(limits), experts_workspace_bytes(limits),
                     limits.attention.empty() ? 0 : attention_workspace_bytes(limits)});
  }
};

const CudaBackend kBackend;

}  // namespace

extern "C" const Backend* const tidepool_cuda_backend = &kBackend;

}  // namespace tidepool::cuda
