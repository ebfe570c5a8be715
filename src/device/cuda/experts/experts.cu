#include "device/cuda/experts/experts.cuh"

#include <algorithm>
#include <array>
#include <optional>

#include "base/assert.h"
#include "base/error.h"
#include "device/cuda/experts/cache.cuh"
#include "device/cuda/matmul/packer.cuh"

// A layer's experts on the GPU, and the order of the kernels that mix them.
namespace tidepool::cuda {
namespace {

constexpr size_t kResultBytes = size_t{80} << 20;

std::array<TensorView, 3> projections_of(const ExpertSource& source) {
  return {source.gate_up.parts[0], source.gate_up.parts[1], source.down.parts[0]};
}

void pack_expert(const Packer& packer, const ExpertSource& source, const ExpertLayout& layout, std::byte* out) {
  const std::array<TensorView, 3> projections = projections_of(source);
  for (const int i : {kGate, kUp, kDown}) {
    if (projections[i].type != layout.types[i])
      fail("a layer's experts differ in their tensor types; use --device cpu");
    packer.pack(projections[i], out + layout.offsets[i]);
  }
}

class PackedExperts final : public Experts {
 public:
  PackedExperts(const Context& context, HostMemory& host_memory, const ExpertsSource& source, const ExpertSlots& slots)
      : form_(source), held_(slots.hold_all(form_.routing) ? form_.routing.experts : slots.count) {
    const int experts = form_.routing.experts;
    const auto& [routed, shared] = form_.layouts;
    const bool has_shared = form_.routing.shared != SharedExpert::none;
    storage_ = context.allocate(held_ * routed.bytes + (has_shared ? shared.bytes : 0));
    Buffer backings = host_memory.allocate(held_ < experts ? experts * routed.bytes : 0);
    if (backings.location() == Location::pageable)
      fail(
          "the experts that the GPU cannot hold need pinned memory; raise --pinned-memory, or use --target-devices "
          "cuda:0,cpu");

    const Packer packer(context);
    std::byte* all = held_ < experts ? backings.data() : storage_.data();
    for (int i = 0; i < experts; ++i) pack_expert(packer, source.each[i], routed, all + i * routed.bytes);
    if (has_shared) pack_expert(packer, source.each.back(), shared, shared_data());
    gain_ = Gain(packer.finish());
    if (held_ < experts) cache_.emplace(context, form_, slots, storage_.data(), std::move(backings));
  }

  ExpertUse read_use() const override { return cache_ ? cache_->read_use() : ExpertUse(); }

  void mix(const Context& context, const ExpertsArgs& args) const {
    Arena arena(context.workspace().data());
    ExpertWork work(arena, form_, args.rows, held_);
    TIDEPOOL_ASSERT(arena.bytes() <= context.workspace().bytes());
    work.routed = storage_.data();
    work.shared = shared_data();
    work.gain = gain_;
    route_rows(context, args, work);
    if (cache_) cache_->fetch(work);
    (form_.groups(args.rows) ? multiply_groups : multiply_choices)(context, work, args.out);
  }

 private:
  std::byte* shared_data() const { return storage_.data() + held_ * form_.layouts[0].bytes; }

  ExpertForm form_;
  int held_;  // routed experts
  Buffer storage_;
  Gain gain_;
  std::optional<ExpertCache> cache_;
};

}  // namespace

ExpertLayout::ExpertLayout(const ExpertSource& source) : bytes(0), width(source.width()) {
  const std::array<TensorView, 3> projections = projections_of(source);
  for (const int i : {kGate, kUp, kDown}) {
    types[i] = projections[i].type;
    offsets[i] = bytes;
    bytes += packed_bytes(projections[i]);
  }
}

// Either way the size grows with the rows.
ExpertWork::ExpertWork(Arena& arena, const ExpertForm& expert_form, int row_count, int slots)
    : form(expert_form), rows(row_count) {
  const Routing& routing = form.routing;
  const size_t count = static_cast<size_t>(rows) * form.per_row;
  choices = arena.take<Choice>(count);
  if (form.groups(rows)) {
    counts = arena.take<int>(routing.all_experts() + 1);
    lists = arena.take<int>(static_cast<size_t>(routing.all_experts()) * rows);
    inputs = arena.take<uint4>(static_cast<size_t>(rows) * entries(form.hidden));
    input_scales = arena.take<float>(rows);
    inner = arena.take<uint4>(count * entries(form.widest));
    inner_bounds = arena.take<InnerBounds>(count);
    const size_t slice_floats = count * kSliceColumns;
    const size_t floats = std::clamp(kResultBytes / sizeof(float), slice_floats, slice_floats * slices(form.hidden));
    slab = static_cast<int>(floats / slice_floats) * kSliceColumns;
    results = arena.take<float>(floats);
  } else {
    input_slices = arena.take<InputSlice>(rows * slices(form.hidden));
    inner_slices = arena.take<InputSlice>(count * slices(form.widest));
  }
  if (ExpertSlots{slots}.hold_all(routing)) return;
  const size_t most_misses = std::min(routing.experts - slots, rows * routing.used);
  addresses = arena.take<const std::byte*>(routing.experts);
  miss_count = arena.take<int>(1);
  misses = arena.take<int>(most_misses);
  staging = arena.take<std::byte>(most_misses * form.layouts[0].bytes);
}

size_t expert_bytes(const ExpertSource& source) { return ExpertLayout(source).bytes; }

size_t experts_workspace_bytes(const OpLimits& limits) {
  size_t bytes = 0;
  for (const ExpertsShape& shape : limits.experts) {
    const ExpertForm form(*shape.source);
    int ungrouped = 1;
    while (ungrouped < limits.rows && !form.groups(ungrouped + 1)) ++ungrouped;
    for (const int rows : {ungrouped, limits.rows}) {
      Arena arena;
      const ExpertWork work(arena, form, rows, shape.slots);
      bytes = std::max(bytes, arena.bytes());
    }
  }
  return bytes;
}

std::unique_ptr<Experts> load_experts(const Context& context, HostMemory& host_memory, const ExpertsSource& source,
                                      const ExpertSlots& slots) {
  return std::make_unique<PackedExperts>(context, host_memory, source, slots);
}

void mix_experts(const Context& context, const ExpertsArgs& args) {
  if (args.rows > 0) static_cast<const PackedExperts&>(*args.experts).mix(context, args);
}

}  // namespace tidepool::cuda
