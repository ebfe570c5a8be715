#include "device/transfer.h"
#include "model/stage.h"

// Saving and restoring what a sequence has beside its chunks: recurrent state and rings.
namespace tidepool {

std::vector<float> Stage::save_state(int sequence) {
  std::vector<float> saved;
  for (const Buffer& state : states_) {
    const size_t floats = state.bytes() / sizeof(float) / sequences_;
    const std::vector<float> part = download(device_, state.data<float>() + sequence * floats, floats);
    saved.insert(saved.end(), part.begin(), part.end());
  }
  return saved;
}

void Stage::restore_state(int sequence, std::span<const float> saved) {
  for (const Buffer& state : states_) {
    const size_t bytes = state.bytes() / sequences_;
    if (saved.empty()) {
      device_.fill(state.data() + sequence * bytes, 0, bytes);
    } else {
      device_.copy(state.data() + sequence * bytes, saved.data(), bytes);
      saved = saved.subspan(bytes / sizeof(float));
    }
  }
}

size_t Stage::state_bytes() const {
  size_t bytes = 0;
  for (const Buffer& state : states_) bytes += state.bytes() / sequences_;
  return bytes;
}

std::span<std::byte> Stage::slot_bytes(int slot) {
  return saved_states_ ? std::span(saved_states_->backing(slot).data, state_bytes()) : std::span<std::byte>();
}

void Stage::save_to_slot(int sequence, int slot) {
  std::byte* next = slot_bytes(slot).data();
  for (const Buffer& state : states_) {
    const size_t bytes = state.bytes() / sequences_;
    device_.copy(next, state.data() + sequence * bytes, bytes);
    next += bytes;
  }
}

void Stage::restore_from_slot(int sequence, int slot) {
  const std::span<std::byte> saved = slot_bytes(slot);
  restore_state(sequence, {reinterpret_cast<const float*>(saved.data()), saved.size() / sizeof(float)});
}

}  // namespace tidepool
