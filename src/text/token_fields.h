#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

#include "base/json.h"

// How a model's files name a token.
namespace tidepool {

inline bool is_id_below(const nlohmann::json& id, size_t limit) {
  return id.is_number_integer() && id.get<uint64_t>() < limit;
}

// The spelling that tokenizer_config.json gives for "bos", "eos" and the like, bare or inside an object.
inline const nlohmann::json& configured_token(const nlohmann::json& config, const std::string& name) {
  const nlohmann::json& token = member(config, name + "_token");
  return token.is_object() ? member(token, "content") : token;
}

}  // namespace tidepool
