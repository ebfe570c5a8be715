#include "service/flags/flag_table.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/printable.h"

namespace tidepool::service {

const Flag* FlagTable::find(std::string_view name) const {
  const auto found =
      std::ranges::find_if(flags_, [&](const Flag& flag) { return std::ranges::count(flag.names, name) > 0; });
  return found != flags_.end() ? &*found : nullptr;
}

void FlagTable::apply(std::span<const GivenFlag> given) {
  std::map<const Flag*, std::vector<std::string>> values;
  for (const auto& [name, value] : given) {
    const Flag* flag = find(name);
    if (flag == nullptr) fail("there is no setting '{}'; see tidepool serve --help", printable(name));
    if (!value && flag->kind != Flag::Kind::toggle) fail("{} needs a value; see tidepool serve --help", name);
    if (flag->kind != Flag::Kind::list) values[flag].clear();
    values[flag].push_back(value.value_or("true"));
  }
  for (const Flag& flag : flags_) {
    for (const std::string& value : values[&flag]) {
      flag.store(value);
      applied_.insert(flag.names.front());
    }
  }
}

}  // namespace tidepool::service
