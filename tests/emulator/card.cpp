#include "emulator/card.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.h"

namespace tidepool::emulator {
namespace {

constexpr std::array kCards = {Card{.name = "sm_75",
                                    .capability = 75,
                                    .shared_bytes = 64 << 10,
                                    .sm_count = 3,
                                    .has_memory_pools = false,
                                    .registers_host_memory = false,
                                    .runs_backwards = true},
                               Card{.name = "sm_86",
                                    .capability = 86,
                                    .shared_bytes = 99 << 10,
                                    .sm_count = 10,
                                    .has_memory_pools = true,
                                    .registers_host_memory = true,
                                    .runs_backwards = false}};

const Card& named_card() {
  const char* name = std::getenv("TIDEPOOL_EMULATED_CARD");
  if (name == nullptr) return kCards.back();
  const auto found = std::ranges::find(kCards, name, &Card::name);
  if (found == kCards.end()) fail("TIDEPOOL_EMULATED_CARD is '{}'; use sm_75 or sm_86", name);
  return *found;
}

}  // namespace

const Card& card() {
  static const Card& named = named_card();
  return named;
}

}  // namespace tidepool::emulator
