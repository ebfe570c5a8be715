#include <stdexcept>
#include <string>

// XGrammar's messages quote the client's schema, so they go to that client and never to the log.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw std::runtime_error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& /*message*/) {}

}  // namespace xgrammar
