#pragma once

#include <string>
#include <string_view>
#include <vector>

// What the names of GGUF files say, in a folder or in a hub repository.
namespace tidepool {

// Every part of NAME-00001-of-0000N.gguf in order. Any other name stands alone.
std::vector<std::string> gguf_parts(const std::string& first);

// Whether it begins as those of drafters do: mtp-NAME.gguf and the like.
bool names_drafter(std::string_view name);

// The names that begin a language model: no projectors, importance matrices or later parts. Sorted. Drafters
// count only if there is nothing else, or if what was `asked` for names one.
std::vector<std::string> gguf_models(const std::vector<std::string>& names, std::string_view asked = {});

// Those models that `quant` names, in either letter case: as the whole file name, or else as words within it.
std::vector<std::string> gguf_models_named(const std::vector<std::string>& models, std::string_view quant);

// For a message: the first few names, between commas.
std::string list_names(const std::vector<std::string>& names);

}  // namespace tidepool
