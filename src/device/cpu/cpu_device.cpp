#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "base/memory_size.h"
#include "device/backend.h"
#include "device/cpu/ops.h"

namespace tidepool {

bool cpu_has(CpuIsa isa) {
#if defined(__x86_64__)
  // Not every compiler can ask for F16C or AVX-VNNI by name. A virtual machine may hide either alone.
  unsigned features = 0;
  unsigned unused = 0;
  if (isa == CpuIsa::avx2) {
    __get_cpuid(1, &unused, &unused, &features, &unused);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (features & bit_F16C) != 0;
  }
  if (isa == CpuIsa::avx_vnni) {
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    return cpu_has(CpuIsa::avx2) && (features & bit_AVXVNNI) != 0;
  }
  if (isa == CpuIsa::avx512) {
    return cpu_has(CpuIsa::avx2) && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  }
  if (isa == CpuIsa::amx) {
    // Linux lends the tiles only on request. Every processor that has them multiplies bytes.
    constexpr int kRequestPermission = 0x1023;
    constexpr int kTileData = 18;
    return cpu_has(CpuIsa::avx512) && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }
#elif defined(__aarch64__)
  if (isa == CpuIsa::neon) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return isa == CpuIsa::portable;
}

namespace cpu {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(const Backend& backend, const DeviceOptions& options)
      : backend_(backend), context_{ThreadPool(options.threads), cpu::best_isa_up_to(options.max_isa), {}} {}

  const Backend& backend() const override { return backend_; }
  std::string name() const override {
    constexpr std::array kNames = {"portable", "NEON", "AVX2", "AVX-VNNI", "AVX-512", "AMX"};
    return fmt::format("CPU ({} threads, {})", context_.threads.size(), kNames[static_cast<size_t>(context_.isa)]);
  }

  Buffer allocate(size_t bytes) override { return cpu::allocate(bytes); }
  Buffer allocate_host(size_t bytes) override { return cpu::allocate(bytes, Location::pinned); }
  std::unique_ptr<Matrix> load_matrix(const MatrixSource& source, std::byte* place) override {
    return cpu::load_matrix(context_, source, place);
  }
  std::unique_ptr<Experts> load_experts(const ExpertsSource& source, const ExpertSlots& /*slots*/) override {
    return cpu::load_experts(context_, source);
  }
  bool reads_sources() const override { return true; }
  void reserve(const OpLimits& limits) override {
    context_.workspace = allocate(backend_.workspace_bytes({.threads = context_.threads.size()}, limits));
  }

  void copy(void* to, const void* from, size_t bytes) override {
    std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
  }
  void fill(void* to, uint8_t byte, size_t bytes) override { std::fill_n(static_cast<uint8_t*>(to), bytes, byte); }
  void synchronize() override {}
  void replay(uint64_t /*key*/, const std::function<void()>& enqueue) override { enqueue(); }
  void forget_replays() override {}

  void embed(const EmbedArgs& args) override { cpu::embed(context_, args); }
  void next_row(const NextRowArgs& args) override { args.apply(); }
  void gather(const GatherArgs& args) override {
    const auto width = static_cast<size_t>(args.width);
    for (int row = 0; row < args.rows; ++row)
      std::copy_n(args.in + args.indices[row] * width, width, args.out + row * width);
  }
  void matmul(const MatmulArgs& args) override { cpu::matmul(context_, args); }
  void mix_experts(const ExpertsArgs& args) override { cpu::mix_experts(context_, args); }
  void gated_delta(const DeltaArgs& args) override { cpu::gated_delta(context_, args); }
  void mask_logits(const MaskArgs& args) override { cpu::mask_logits(args); }
  void sample(const SampleArgs& args) override { cpu::sample(context_, args); }

  void normalize(const NormArgs& args) override { cpu::normalize(context_, args); }
  void gate(const GateArgs& args) override { cpu::gate(context_, args); }
  void cap(const CapArgs& args) override { cpu::cap(context_, args); }
  void scale(const ScaleArgs& args) override { cpu::scale(args); }
  void resize_rows(const ResizeArgs& args) override { cpu::resize_rows(args); }

  void append(const AppendArgs& args) override { cpu::append(context_, args); }
  void choose_pages(const ChooseArgs& args) override { cpu::choose_pages(context_, args); }
  void fetch_pages(const FetchArgs& args) override { cpu::fetch_pages(context_, args); }
  void choose_blocks(const ChooseBlocksArgs& args) override { cpu::choose_blocks(context_, args); }
  void attend(const AttendArgs& args) override { cpu::attend(context_, args); }

  void index_keys(const IndexKeysArgs& args) override { cpu::index_keys(context_, args); }
  void summarize(const SummarizeArgs& args) override { cpu::summarize(context_, args); }
  void score_chunks(const ScoreChunksArgs& args) override { cpu::score_chunks(context_, args); }
  void read_rows(const ReadRowsArgs& args) override { cpu::read_rows(context_, args); }
  void weigh_tokens(const WeighArgs& args) override { cpu::weigh_tokens(context_, args); }

  void accept_rows(const AcceptRowsArgs& args) override { cpu::accept_rows(args); }
  void accept_delta(const AcceptDeltaArgs& args) override { cpu::accept_delta(context_, args); }
  void parent_rows(const ParentRowsArgs& args) override { cpu::parent_rows(args); }
  void top_tokens(const TopTokensArgs& args) override { cpu::top_tokens(context_, args); }

  double measure_read_bandwidth() override { return cpu::measure_read_bandwidth(context_); }

 private:
  const Backend& backend_;
  Context context_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend()
      : Backend(
            {.name = "cpu", .noun = "CPU", .id = 0, .own_memory = false, .asynchronous = false, .prefill_rows = 256}) {}

  int device_count() const override { return 1; }
  DeviceMemory read_memory(int /*ordinal*/) const override {
    return {.free_bytes = available_host_memory(), .context_bytes = 0};
  }
  std::unique_ptr<Device> open(const DeviceOptions& options) const override {
    return std::make_unique<CpuDevice>(*this, options);
  }

  size_t matrix_bytes(const MatrixSource& source) const override { return cpu::matrix_bytes(source); }
  size_t workspace_bytes(const DeviceOptions& options, const OpLimits& limits) const override {
    const int threads = ThreadPool::resolve_size(options.threads);
    return std::max(dense_workspace_bytes(limits, threads) + experts_workspace_bytes(limits),
                    attention_workspace_bytes(limits, threads));
  }
};

const CpuBackend kBackend;

}  // namespace

extern "C" const Backend* const tidepool_cpu_backend = &kBackend;

Buffer allocate(size_t bytes, Location location) {
  if (bytes == 0) return {};
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail("cannot take {} MiB of host memory; lower --max-ctx or free some memory", bytes >> 20);
  madvise(data, bytes, MADV_HUGEPAGE);
  return {data, bytes, location, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

}  // namespace cpu
}  // namespace tidepool
