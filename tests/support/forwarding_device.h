#pragma once

#include <memory>
#include <utility>

#include "device/device.h"

namespace tidepool::testing {

// Passes every call on, for a test to override some.
class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(std::unique_ptr<Device> device) : inner_(std::move(device)) {}

  const Backend& backend() const override { return inner_->backend(); }
  std::string name() const override { return inner_->name(); }
  Buffer allocate(size_t bytes) override { return inner_->allocate(bytes); }
  Buffer allocate_host(size_t bytes) override { return inner_->allocate_host(bytes); }
  std::unique_ptr<Matrix> load_matrix(const MatrixSource& source, std::byte* place) override {
    return inner_->load_matrix(source, place);
  }
  std::unique_ptr<Experts> load_experts(const ExpertsSource& source, const ExpertSlots& slots) override {
    return inner_->load_experts(source, slots);
  }
  bool reads_sources() const override { return inner_->reads_sources(); }
  void reserve(const OpLimits& limits) override { inner_->reserve(limits); }
  void copy(void* to, const void* from, size_t bytes) override { inner_->copy(to, from, bytes); }
  void copy_strided(const StridedCopy& args) override { inner_->copy_strided(args); }
  void copy_aside(void* to, const void* from, size_t bytes) override { inner_->copy_aside(to, from, bytes); }
  void fill(void* to, uint8_t byte, size_t bytes) override { inner_->fill(to, byte, bytes); }
  void synchronize() override { inner_->synchronize(); }
  bool busy() override { return inner_->busy(); }
  void mark() override { inner_->mark(); }
  void await_mark() override { inner_->await_mark(); }
  void prefetch(int lane, void* to, const void* from, size_t bytes) override {
    inner_->prefetch(lane, to, from, bytes);
  }
  void await_prefetch(int lane) override { inner_->await_prefetch(lane); }
  void replay(uint64_t key, const std::function<void()>& enqueue) override { inner_->replay(key, enqueue); }
  void forget_replays() override { inner_->forget_replays(); }
  void feed_forward(const MatmulArgs& gated, const MatmulArgs& down) override { inner_->feed_forward(gated, down); }
  double measure_read_bandwidth() override { return inner_->measure_read_bandwidth(); }

  void embed(const EmbedArgs& args) override { inner_->embed(args); }
  void gather(const GatherArgs& args) override { inner_->gather(args); }
  void matmul(const MatmulArgs& args) override { inner_->matmul(args); }
  void mix_experts(const ExpertsArgs& args) override { inner_->mix_experts(args); }
  void gated_delta(const DeltaArgs& args) override { inner_->gated_delta(args); }
  void mask_logits(const MaskArgs& args) override { inner_->mask_logits(args); }
  void sample(const SampleArgs& args) override { inner_->sample(args); }
  void next_row(const NextRowArgs& args) override { inner_->next_row(args); }
  void normalize(const NormArgs& args) override { inner_->normalize(args); }
  void gate(const GateArgs& args) override { inner_->gate(args); }
  void cap(const CapArgs& args) override { inner_->cap(args); }
  void scale(const ScaleArgs& args) override { inner_->scale(args); }
  void resize_rows(const ResizeArgs& args) override { inner_->resize_rows(args); }
  void append(const AppendArgs& args) override { inner_->append(args); }
  void choose_pages(const ChooseArgs& args) override { inner_->choose_pages(args); }
  void fetch_pages(const FetchArgs& args) override { inner_->fetch_pages(args); }
  void choose_blocks(const ChooseBlocksArgs& args) override { inner_->choose_blocks(args); }
  void attend(const AttendArgs& args) override { inner_->attend(args); }
  void index_keys(const IndexKeysArgs& args) override { inner_->index_keys(args); }
  void summarize(const SummarizeArgs& args) override { inner_->summarize(args); }
  void score_chunks(const ScoreChunksArgs& args) override { inner_->score_chunks(args); }
  void read_rows(const ReadRowsArgs& args) override { inner_->read_rows(args); }
  void weigh_tokens(const WeighArgs& args) override { inner_->weigh_tokens(args); }
  void accept_rows(const AcceptRowsArgs& args) override { inner_->accept_rows(args); }
  void accept_delta(const AcceptDeltaArgs& args) override { inner_->accept_delta(args); }
  void parent_rows(const ParentRowsArgs& args) override { inner_->parent_rows(args); }
  void top_tokens(const TopTokensArgs& args) override { inner_->top_tokens(args); }

 protected:
  Device& inner() { return *inner_; }

 private:
  std::unique_ptr<Device> inner_;
};

}  // namespace tidepool::testing
