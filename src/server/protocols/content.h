#pragma once

#include <cstdint>
#include <string>

#include "server/field.h"

// The parts of a message, in any protocol's spelling, as text.
namespace tidepool::server {

// What becomes of a part that the model cannot read, or that is unknown. The user can take back a new one, but the
// client will resend any other for good.
enum class Attachments : uint8_t { refuse, replace };

// A string, or a list of parts.
std::string read_text(const Field& content, Attachments attachments);
std::string text_of_part(const Field& part, Attachments attachments);
void add_line(std::string& text, std::string_view more);

// An item or a part that has no other rendering, as JSON without what only its maker can read.
std::string text_of_unknown(const Field& item);

}  // namespace tidepool::server
