#include "text/schema/references.h"

#include "base/error.h"
#include "base/json.h"
#include "base/printable.h"
#include "format/url.h"

namespace tidepool::schema {
namespace {

constexpr size_t kLongestId = 2048;

// RFC 3986, without dot segments beyond a leading one. `base` has no fragment. libcurl joins only URLs with a host,
// and an id may be a URN or a bare name.
std::string join_uri(const std::string& base, const std::string& reference) {
  if (reference.empty() || reference.starts_with('#')) return base + reference;
  const size_t mark = reference.find_first_of(":/#");
  if (mark != std::string::npos && reference[mark] == ':') return reference;
  if (!reference.starts_with('/'))
    return base.substr(0, base.rfind('/') + 1) + reference.substr(reference.starts_with("./") ? 2 : 0);
  const size_t host = base.find("//");
  return host == std::string::npos ? reference : base.substr(0, base.find('/', host + 2)) + reference;
}

}  // namespace

References::References(const Json& root, bool ids_beside_references) : ids_beside_references_(ids_beside_references) {
  index(root, &named_.emplace("", &root).first->first);
}

void References::index(const Json& value, const std::string* base) {
  if (value.is_object()) {
    for (const char* key : {"$id", "id"}) {
      const std::string id = string_member(value, key);
      if (id.empty() || base->size() + id.size() > kLongestId || (!ids_beside_references_ && value.contains("$ref")))
        continue;
      std::string uri = join_uri(*base, id);
      if (uri.ends_with('#')) uri.pop_back();
      const std::string& name = named_.emplace(uri, &value).first->first;
      if (uri.find('#') == std::string::npos) base = &name;
      break;
    }
    for (const char* key : {"$anchor", "$dynamicAnchor"}) {
      if (value.contains(key)) named_.emplace(*base + "#" + string_member(value, key), &value);
    }
    for (const char* key : {"$dynamicAnchor", "$recursiveAnchor"}) {
      if (value.contains(key) && !dynamic_anchors_.insert(value[key]).second) rival_anchors_ = true;
    }
    if (!base->empty()) bases_[&value] = base;
  }
  if (!value.is_structured()) return;
  for (const Json& child : value) index(child, base);
}

const Json* References::find(const std::string& uri) const {
  const size_t hash = std::min(uri.find('#'), uri.size());
  const std::string fragment = percent_decode(uri.substr(std::min(hash + 1, uri.size())));
  const bool anchor = !fragment.empty() && !fragment.starts_with('/');
  const auto named = named_.find(anchor ? uri : uri.substr(0, hash));
  if (named == named_.end()) return nullptr;
  try {
    return anchor ? named->second : &named->second->at(Json::json_pointer(fragment));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

const Json& References::resolve(const Json& from, const std::string& reference) const {
  const auto base = bases_.find(&from);
  const Json* target = find(join_uri(base == bases_.end() ? "" : *base->second, reference));
  // Many schemas give ids to their parts as mere labels, and still count from the root.
  if (target == nullptr) target = find(reference);
  if (target == nullptr) fail("the reference '{}' names nothing in this schema", printable(reference));
  return *target;
}

}  // namespace tidepool::schema
