#include "text/schema/branches.h"

#include <algorithm>
#include <iterator>

namespace tidepool::schema {
namespace {

// Each branch is followed on its own while a value is written, so their product has the lower limit.
constexpr size_t kMostOptions = 1024;
constexpr size_t kMostProducts = 32;
constexpr int kMostBranchingSteps = 100'000;
constexpr int kDeepestBranching = 64;

void leave_open(std::vector<Branch>& branches) {
  for (Branch& branch : branches) branch.exact = branch.whole = false;
}

}  // namespace

std::vector<Branch> Brancher::branches(const Schemas& schemas, int64_t& steps) {
  steps_ = kMostBranchingSteps;
  std::vector<Branch> branches(1);
  for (const Schema* schema : schemas) conjoin(branches, schema, 0);
  steps -= kMostBranchingSteps - steps_;
  return branches;
}

void Brancher::conjoin(std::vector<Branch>& branches, const Schema* schema, int depth) {
  if (schema == nullptr || branches.empty()) return;
  if (depth > kDeepestBranching || steps_ < 0) return leave_open(branches);
  bool is_new = false;
  for (Branch& branch : branches) {
    steps_ -= 1 + static_cast<int>(branch.parts.size());
    if (std::ranges::count(branch.parts, schema) > 0) continue;
    is_new = true;
    branch.parts.push_back(schema);
    branch.types &= schema->types;
    branch.exact = branch.exact && schema->one_of.empty() && schema->negated == nullptr && schema->condition == nullptr;
  }
  std::erase_if(branches, [](const Branch& branch) { return branch.types == 0; });
  if (!is_new) return;
  for (const Schema* part : schema->all_of) conjoin(branches, part, depth + 1);
  for (const Schemas& options : choices_in(*schema)) choose(branches, options, depth + 1);
}

void Brancher::choose(std::vector<Branch>& branches, const Schemas& options, int depth) {
  if (steps_ < 0) return leave_open(branches);
  const size_t most = std::max(branches.size(), branches.size() == 1 ? kMostOptions : kMostProducts);
  std::vector<Branch> all;
  for (const Schema* option : options) {
    std::vector<Branch> some = branches;
    conjoin(some, option, depth);
    std::ranges::move(some, std::back_inserter(all));
    if (all.size() > most) return leave_open(branches);
  }
  branches = std::move(all);
}

// Of each list, a value follows at least one.
const std::vector<Schemas>& Brancher::choices_in(const Schema& schema) {
  const auto [known, is_new] = choices_.try_emplace(&schema);
  std::vector<Schemas>& choices = known->second;
  if (!is_new) return choices;
  if (!schema.any_of.empty()) choices.push_back(schema.any_of);
  if (!schema.one_of.empty()) choices.push_back(schema.one_of);
  if (schema.negated != nullptr) choices.push_back({opposite(*schema.negated)});
  if (schema.condition != nullptr) {
    choices.push_back({keep({.all_of = {schema.condition, schema.if_true}}),
                       keep({.all_of = {opposite(*schema.condition), schema.if_false}})});
  }
  for (const auto& [key, dependent] : schema.dependents)
    choices.push_back({without(key), keep({.required = {key}, .all_of = {dependent}})});
  return choices;
}

// Admits all that `schema` does not. Null, for anything, unless that speaks only of types and properties.
const Schema* Brancher::opposite(const Schema& schema) {
  if (schema != Schema{.types = schema.types, .properties = schema.properties, .required = schema.required})
    return nullptr;
  Schemas ways = {keep({.types = static_cast<Types>(kAnyType & ~schema.types)})};
  for (const std::string& key : schema.required) ways.push_back(keep({.types = kObject, .all_of = {without(key)}}));
  if (schema.properties) {
    for (const auto& [key, property] : *schema.properties)
      ways.push_back(keep({.types = kObject, .properties = {{{key, keep({.negated = property})}}}, .required = {key}}));
  }
  return keep({.any_of = std::move(ways)});
}

const Schema* Brancher::without(const std::string& key) { return keep({.properties = {{{key, keep({.types = 0})}}}}); }

}  // namespace tidepool::schema
