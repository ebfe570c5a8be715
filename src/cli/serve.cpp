#include "cli/commands.h"
namespace tidepool::cli {
int serve(const Arguments&) { return 1; }
}  // namespace tidepool::cli
