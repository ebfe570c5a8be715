#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "text/schema/schema.h"

namespace tidepool::schema {

// Finds what a $ref names within one document, by pointer, anchor or id. Nothing is ever fetched.
class References {
 public:
  // `root` must outlive this.
  explicit References(const Json& root);

  // `from` is the object that holds the reference. Throws Error if there is no such thing.
  const Json& resolve(const Json& from, const std::string& reference) const;

 private:
  void index(const Json& value, const std::string* base);
  const Json* find(const std::string& uri) const;

  std::map<std::string, const Json*> named_;                   // by URI, with the anchor if it is one
  std::unordered_map<const Json*, const std::string*> bases_;  // keys of the former
};

}  // namespace tidepool::schema
