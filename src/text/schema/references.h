#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "text/schema/schema.h"

namespace tidepool::schema {

// Finds what a $ref names within one document, by pointer, anchor or id. Nothing is ever fetched.
class References {
 public:
  // `root` must outlive this. Older drafts ignore an id that stands beside a $ref.
  References(const Json& root, bool ids_beside_references);

  // If not, a dynamic reference names the same as a plain one.
  bool has_rival_anchors() const { return rival_anchors_; }

  // `from` is the object that holds the reference. Throws Error if there is no such thing.
  const Json& resolve(const Json& from, const std::string& reference) const;

 private:
  void index(const Json& value, const std::string* base);
  const Json* find(const std::string& uri) const;

  std::map<std::string, const Json*> named_;                   // by URI, with the anchor if it is one
  std::unordered_map<const Json*, const std::string*> bases_;  // keys of the former
  std::set<Json> dynamic_anchors_;
  bool rival_anchors_ = false;
  bool ids_beside_references_;
};

}  // namespace tidepool::schema
