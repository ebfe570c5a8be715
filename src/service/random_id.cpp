#include "service/random_id.h"

#include <random>

namespace tidepool::service {

std::string make_id(std::string_view prefix) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  constexpr int kLength = 24;
  std::random_device entropy;
  std::seed_seq seed{entropy(), entropy(), entropy(), entropy()};
  std::mt19937_64 random(seed);
  std::string id(prefix);
  for (int i = 0; i < kLength; ++i) id += kLetters[random() % kLetters.size()];
  return id;
}

}  // namespace tidepool::service
