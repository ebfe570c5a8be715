#pragma once

#include "model/weights.h"

// Each part of a model lists its fields once, in `static void describe(auto& self, auto& to)`, where `self` may be
// const. Loading, the memory plan, streaming and the cache's fingerprint all read that list. It names the fields in a
// structured binding, so a new field does not compile until it is there, and hands each to one of these:
//
//   to.weights(...)            Linear, ExpertWeights and Constants
//   to.optional_weights(...)   the same, where only some models have them
//   to.settings(...)           numbers that change what is computed
//   to.optional_settings(...)  the same, where zero stands for what models did before the field existed
//   to.index_settings(...)     numbers that change only the keys' index codes
//   to.implied(...)            what follows from the other fields, or changes nothing that is stored
//
// Disk caches are named after the order of the weights and of the settings. So a new field is an optional one.
namespace tidepool {

// The reader of descriptions that wants the weights alone.
template <typename Visit>
struct WeightVisitor {
  const Visit& visit;

  void weights(auto&... each) const { (visit(each), ...); }
  void optional_weights(auto&... each) const { ((each.present() ? visit(each) : void()), ...); }
  void settings(const auto&... /*each*/) const {}
  void optional_settings(const auto&... /*each*/) const {}
  void index_settings(const auto&... /*each*/) const {}
  void implied(const auto&... /*each*/) const {}
};

template <typename Part>
void describe(Part& part, auto& to) {
  Part::describe(part, to);
}

template <typename Visit>
void for_each_weight(auto& part, const Visit& visit) {
  const WeightVisitor<Visit> visitor{visit};
  describe(part, visitor);
}

}  // namespace tidepool
