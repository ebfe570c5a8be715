#pragma once

#include <deque>
#include <map>
#include <vector>

#include "text/schema/schema.h"

namespace tidepool::schema {

// One way to follow a schema: by the keywords of all these parts, leaving aside those that combine schemas.
struct Branch {
  Schemas parts;
  Types types = kAnyType;
  bool exact = true;  // if not, a value that follows the parts must still be validated
  bool whole = true;  // if not, some choice was left open, and its schemas are missing from the parts
};

// Multiplies out allOf, anyOf, oneOf, not, if and dependencies. Owns the schemas that it makes up on the way.
class Brancher {
 public:
  // Every value that follows all the schemas follows one of the branches. The work is taken from `steps`.
  std::vector<Branch> branches(const Schemas& schemas, int64_t& steps);

  const Schema* keep(Schema schema) { return &made_.emplace_back(std::move(schema)); }

 private:
  void conjoin(std::vector<Branch>& branches, const Schema* schema, int depth);
  void choose(std::vector<Branch>& branches, const Schemas& options, int depth);
  const std::vector<Schemas>& choices_in(const Schema& schema);
  const Schema* opposite(const Schema& schema);
  const Schema* without(const std::string& key);

  std::deque<Schema> made_;
  std::map<const Schema*, std::vector<Schemas>> choices_;
  int steps_ = 0;
};

}  // namespace tidepool::schema
