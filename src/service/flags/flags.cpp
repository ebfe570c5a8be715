#include "service/flags/flags.h"

namespace tidepool::service {
namespace {

std::vector<std::string> split_names(std::string_view names) {
  return *parse_list<std::string>(names, [](std::string_view name) { return std::string(name); });
}

}  // namespace

void Flags::custom(const std::string& names, const std::string& type, const std::string& help,
                   const std::string& expected, const std::function<bool(const std::string&)>& store) {
  const std::string name = split_names(names).front();
  table_.add({.kind = Flag::Kind::value,
              .names = split_names(names),
              .value_name = type,
              .heading = heading_,
              .help = help,
              .store = [=](const std::string& value) {
                if (!store(value)) fail("{} cannot be '{}'; it takes {}", name, value, expected);
              }});
}

void Flags::list(const std::string& names, std::vector<std::string>& target, const std::string& type,
                 const std::string& help) {
  table_.add({.kind = Flag::Kind::list,
              .names = split_names(names),
              .value_name = type,
              .heading = heading_,
              .help = help,
              .store = [&target](const std::string& value) { target.push_back(value); }});
}

void Flags::toggle(const std::string& names, bool& target, const std::string& help) {
  table_.add({.kind = Flag::Kind::toggle,
              .names = split_names(names),
              .heading = heading_,
              .help = help,
              .store = [names, &target](const std::string& value) {
                target = value == "true" || value == "on" || value == "yes" || value == "1";
                if (!target && value != "false" && value != "off" && value != "no" && value != "0")
                  fail("{} cannot be '{}'; it takes no value, or true or false", names, value);
              }});
}

}  // namespace tidepool::service
