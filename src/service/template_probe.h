#pragma once

#include "service/chat_text.h"

namespace tidepool::service {

// Finds what a template does by trying small conversations on it.
TemplateTraits probe_template(const ChatTemplate& chat_template);

}  // namespace tidepool::service
