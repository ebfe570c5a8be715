#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <future>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/log.h"
#include "base/printable.h"
#include "cli/commands.h"
#include "server/http/http_server.h"
#include "server/routes.h"
#include "service/random_id.h"

// An agent learns of the server through its arguments and environment alone, so the user's files stay as they are.
namespace tidepool::cli {
namespace {

struct Endpoint {
  std::string url;
  std::string key;
  int context_length;
};

struct Invocation {
  std::vector<std::string> words;
  std::map<std::string, std::string> variables;  // an empty one is taken away
};

// It believes the context length only of a model that it does not know, and gives up on a prefill after ten minutes of
// pings.
Invocation for_claude(const Endpoint& server) {
  constexpr const char* kPatienceMs = "7200000";
  return {{},
          {{"ANTHROPIC_BASE_URL", server.url},
           {"ANTHROPIC_AUTH_TOKEN", server.key},
           {"ANTHROPIC_API_KEY", ""},
           {"ANTHROPIC_MODEL", "local"},
           {"ANTHROPIC_DEFAULT_OPUS_MODEL", "local"},
           {"ANTHROPIC_DEFAULT_SONNET_MODEL", "local"},
           {"ANTHROPIC_DEFAULT_HAIKU_MODEL", "local"},
           {"CLAUDE_CODE_MAX_CONTEXT_TOKENS", std::to_string(server.context_length)},
           {"CLAUDE_STREAM_IDLE_TIMEOUT_MS", kPatienceMs},
           {"API_TIMEOUT_MS", kPatienceMs},
           {"CLAUDE_CODE_USE_BEDROCK", ""},
           {"CLAUDE_CODE_USE_VERTEX", ""},
           {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"}}};
}

Invocation for_codex(const Endpoint& server) {
  return {
      {"-c",
       fmt::format(
           R"(model_providers.tidepool={{name="Tidepool", base_url="{}/v1", wire_api="responses", env_key="TIDEPOOL_API_KEY"}})",
           server.url),
       "-c", R"(model_provider="tidepool")", "-c", R"(model="local")", "-c",
       fmt::format("model_context_window={}", server.context_length)},
      {{"TIDEPOOL_API_KEY", server.key}}};
}

Invocation for_opencode(const Endpoint& server) {
  // Some releases do not expand {env:...} in this variable, and one saves its contents to a file if they name no
  // schema.
  const nlohmann::json limit = {{"context", server.context_length},
                                {"output", std::min(32768, server.context_length / 4)}};
  const nlohmann::json provider = {{"npm", "@ai-sdk/openai-compatible"},
                                   {"options", {{"baseURL", server.url + "/v1"}, {"apiKey", server.key}}},
                                   {"models", {{"local", {{"limit", limit}}}}}};
  const nlohmann::json config = {{"$schema", "https://opencode.ai/config.json"},
                                 {"model", "tidepool/local"},
                                 {"small_model", "tidepool/local"},
                                 {"provider", {{"tidepool", provider}}}};
  return {{}, {{"OPENCODE_CONFIG_CONTENT", config.dump()}, {"TIDEPOOL_API_KEY", server.key}}};
}

std::filesystem::path find_program(const std::string& name) {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::filesystem::path file = std::filesystem::path(folder) / name;
    if (access(file.c_str(), X_OK) == 0 && std::filesystem::is_regular_file(file)) return file;
  }
  fail("there is no program '{}' on the PATH; install it first", name);
}

std::vector<char*> as_c_strings(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Returns its exit status. Ctrl-C reaches it from the terminal and is its own affair; SIGTERM is passed on.
int run_agent(const std::filesystem::path& program, Invocation invocation) {
  std::vector<std::string> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!invocation.variables.contains({*entry, std::strcspn(*entry, "=")})) environment.emplace_back(*entry);
  }
  for (const auto& [name, value] : invocation.variables) {
    if (!value.empty()) environment.push_back(fmt::format("{}={}", name, value));
  }
  invocation.words.insert(invocation.words.begin(), program);
  std::signal(SIGINT, [](int /*signal*/) {});
  static pid_t agent = 0;
  if (const int error = posix_spawn(&agent, program.c_str(), nullptr, nullptr, as_c_strings(invocation.words).data(),
                                    as_c_strings(environment).data()))
    fail("cannot start {}: {}; install it again", printable_path(program), std::strerror(error));
  std::signal(SIGTERM, [](int number) { kill(agent, number); });
  int status = 0;
  while (waitpid(agent, &status, 0) < 0 && errno == EINTR) {
  }
  for (const int number : {SIGTERM, SIGINT}) std::signal(number, SIG_DFL);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

int launch(const Arguments& arguments) {
  const std::map<std::string, Invocation (*)(const Endpoint&)> agents = {
      {"claude", for_claude}, {"codex", for_codex}, {"opencode", for_opencode}};
  if (!agents.contains(arguments.agent))
    fail("'{}' cannot be launched; name claude, codex or opencode", printable(arguments.agent));
  if (arguments.serving.upstream.base) fail("only tidepool serve can be a proxy; leave out --prefill-upstream-base");
  const std::filesystem::path program = find_program(arguments.agent);

  // A key of its own keeps the machine's other users out.
  server::HttpOptions options = arguments.serving.http;
  const std::string key = options.access.api_key.value_or(service::make_id("tp-"));
  options.access.api_key = key;
  server::HttpServer http(options);
  const std::unique_ptr<service::Service> service = service::load(arguments, progress_for(arguments));
  const std::vector<server::Route> routes = server::model_routes(*service, arguments.serving.heartbeat());
  Invocation invocation = agents.at(arguments.agent)({http.url(), key, service->context_length()});
  invocation.words.insert(invocation.words.end(), arguments.agent_words.begin(), arguments.agent_words.end());

  log_info("serving  {} to {}", http.url(), arguments.agent);
  set_log_threshold(LogLevel::error);  // the terminal is the agent's now
  const std::future<void> serving = std::async(std::launch::async, [&] { http.run(routes); });
  const std::shared_ptr<void> stopper(nullptr, [&](void*) { http.stop(); });
  return run_agent(program, std::move(invocation));
}

}  // namespace tidepool::cli
