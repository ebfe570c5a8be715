#include "device/backend.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include "base/error.h"

namespace tidepool {
namespace {

// What to tell someone who asks for a back end that their build left out.
struct OptionalBackend {
  std::string_view name;
  std::string_view refusal;
};

constexpr std::array kOptionalBackends = {
    OptionalBackend{"cuda", "this build has no CUDA back end; install the CUDA toolkit and build again"}};

std::vector<const Backend*>& registry() {
  static std::vector<const Backend*> backends;
  return backends;
}

const Backend* find_backend(std::string_view name) {
  const auto found = std::ranges::find(registry(), name, [](const Backend* each) { return each->traits().name; });
  return found != registry().end() ? *found : nullptr;
}

}  // namespace

Backend::Backend(const DeviceTraits& traits) : traits_(traits) {
  registry().push_back(this);
  std::ranges::sort(registry(), {}, [](const Backend* each) { return each->traits().id; });
}

const Backend& Backend::named(std::string_view name) {
  if (const Backend* backend = find_backend(name)) return *backend;
  const auto* left_out = std::ranges::find(kOptionalBackends, name, &OptionalBackend::name);
  if (left_out == kOptionalBackends.end()) fail("there is no back end '{}'", name);
  fail("{}, or use --device cpu", left_out->refusal);
}

std::span<const Backend* const> Backend::all() { return registry(); }

size_t Backend::expert_bytes(const ExpertSource& expert) const {
  return matrix_bytes(expert.gate_up) + matrix_bytes(expert.down);
}

size_t Backend::experts_bytes(const ExpertsShape& shape) const {
  const auto& [routing, each] = *shape.source;
  const int held = experts_host_bytes(shape) > 0 ? shape.slots : routing.experts;
  return held * expert_bytes(each.front()) + (routing.shared != SharedExpert::none ? expert_bytes(each.back()) : 0);
}

size_t Backend::experts_host_bytes(const ExpertsShape& shape) const {
  const auto& [routing, each] = *shape.source;
  if (!traits_.own_memory || ExpertSlots{shape.slots}.hold_all(routing)) return 0;
  return routing.experts * expert_bytes(each.front());
}

const Backend& DeviceOptions::backend() const { return Backend::named(name.backend); }

std::optional<DeviceName> DeviceName::parse(std::string_view text) {
  if (text == DeviceName().backend) return DeviceName();
  const std::string_view name = text.substr(0, text.find(':'));
  const bool known =
      find_backend(name) != nullptr || std::ranges::count(kOptionalBackends, name, &OptionalBackend::name) > 0;
  if (!known || name == DeviceName().backend) return {};
  uint8_t ordinal = 0;
  if (name != text) {
    const auto [end, error] = std::from_chars(text.data() + name.size() + 1, text.data() + text.size(), ordinal);
    if (error != std::errc() || end != text.data() + text.size()) return {};
  }
  return DeviceName{.backend = std::string(name), .ordinal = ordinal};
}

std::string DeviceName::spelling() const {
  return *this == DeviceName() ? backend : fmt::format("{}:{}", backend, ordinal);
}

DeviceName default_device() {
  for (const Backend* backend : Backend::all().subspan(1)) {
    if (backend->device_count() > 0) return {.backend = std::string(backend->traits().name)};
  }
  return {};
}

}  // namespace tidepool
