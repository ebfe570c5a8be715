#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <future>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/printable.h"
#include "cli/program.h"
#include "service/compat/foreign_flags.h"
#include "service/progress_bar.h"
#include "service/ranges.h"
#include "service/service.h"
#include "service/spellings.h"
#include "service/status_report.h"
#include "text/text_file.h"
#include "text/unicode.h"

// The service and its types, for the Python package. The package's `tidepool` command is here too.
namespace tidepool {
namespace {

namespace nb = nanobind;
using namespace service;

constexpr std::chrono::milliseconds kSignalInterval{20};

// Calls `poll` without the GIL until it returns true. Ctrl-C throws.
template <typename Poll>
void wait_until(const Poll& poll) {
  while (true) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const nb::gil_scoped_release release;
    if (poll()) return;
  }
}

// Arguments and settings come as bytes, since a path need not be UTF-8.
std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

using Keywords = std::vector<std::pair<std::string, std::optional<nb::bytes>>>;

Config config_of(const nb::bytes& model, const Keywords& keywords) {
  std::vector<GivenFlag> flags;
  for (const auto& [name, value] : keywords)
    flags.push_back({name, value ? std::optional(string_of(*value)) : std::nullopt});
  return compat::library_config(string_of(model), flags);
}

nb::dict describe(const Finished& finished) {
  constexpr std::array kEndings = {"stop", "stop", "tool_calls", "length", "cancelled"};
  const Reply& reply = finished.reply;
  nb::dict fields;
  fields["finish_reason"] = kEndings[static_cast<size_t>(finished.ending)];
  fields["tokens"] = reply.tokens;
  fields["prompt_tokens"] = reply.prompt_tokens;
  fields["cached_tokens"] = reply.cached_tokens;
  fields["exact"] = reply.exact();
  fields["original_tokens"] = reply.compressed.original_tokens;
  fields["kept_tokens"] = reply.compressed.kept_tokens;
  fields["seed"] = finished.seed;
  fields["engine_seconds"] = reply.queue_seconds + reply.prefill_seconds;
  fields["decode_seconds"] = reply.decode_seconds;
  fields["tokens_per_step"] = reply.tokens_per_step();
  fields["logits"] = nb::bytes(finished.first_logits.data(), finished.first_logits.size() * sizeof(float));
  return fields;
}

class Events {
 public:
  Events(std::shared_ptr<Service> service, std::unique_ptr<EventSource> stream)
      : service_(std::move(service)), stream_(std::move(stream)) {}

  nb::tuple next() {
    std::optional<Event> event;
    wait_until([&] {
      const std::lock_guard lock(mutex_);
      return !stream_ || stream_->ended() || (event = stream_->next(kSignalInterval));
    });
    if (!event) throw nb::stop_iteration();
    if (const auto* failed = std::get_if<Failed>(&event->what)) throw Refusal(failed->why);
    if (const auto* text = std::get_if<ReasoningText>(&event->what)) return nb::make_tuple("reasoning", text->text);
    if (const auto* text = std::get_if<AnswerText>(&event->what)) return nb::make_tuple("text", text->text);
    if (const auto* text = std::get_if<CallArguments>(&event->what)) return nb::make_tuple("arguments", text->text);
    if (const auto* call = std::get_if<CallStarted>(&event->what))
      return nb::make_tuple("call", nb::make_tuple(call->id, call->name));
    if (const auto* finished = std::get_if<Finished>(&event->what)) return nb::make_tuple("end", describe(*finished));
    return nb::make_tuple("start", nb::none());
  }

  void close() {
    const std::lock_guard lock(mutex_);
    stream_.reset();
    service_.reset();
  }

 private:
  std::shared_ptr<Service> service_;
  std::mutex mutex_;
  std::unique_ptr<EventSource> stream_;
};

class Core {
 public:
  Core(const nb::bytes& model, const Keywords& settings) {
    const Config config = config_of(model, settings);
    std::atomic<bool> interrupted = false;
    std::future<void> loading = std::async(std::launch::async, [&] { load(config, interrupted); });
    try {
      wait_until([&] { return loading.wait_for(kSignalInterval) == std::future_status::ready; });
    } catch (const nb::python_error&) {
      interrupted = true;
      throw;
    }
    loading.get();
  }

  std::unique_ptr<Events> start(const Query& query) {
    const std::shared_ptr<Service> service = open();
    return std::make_unique<Events>(service, service->start(query));
  }

  std::shared_ptr<Service> open() {
    const std::lock_guard lock(mutex_);
    if (!service_) fail("this model has been closed; load it again");
    return service_;
  }

  // Streams that are under way keep it loaded until they end.
  void close() {
    const std::lock_guard lock(mutex_);
    service_.reset();
  }

 private:
  void load(const Config& config, const std::atomic<bool>& interrupted) {
    const Progress show = progress_for(config);
    const Progress progress = [&](std::string_view task, uint64_t done, uint64_t total) {
      if (interrupted) fail("interrupted");
      if (show) show(task, done, total);
    };
    service_ = service::load(config, progress);
  }

  std::mutex mutex_;
  std::shared_ptr<Service> service_;
};

// A message may quote bytes that are not text.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Refusal& refusal) {
    const bool callers_fault = refusal.kind == Refusal::Kind::invalid || refusal.kind == Refusal::Kind::prompt_too_long;
    PyErr_SetString(callers_fault ? PyExc_ValueError : PyExc_RuntimeError, repair_utf8(refusal.what()).c_str());
  } catch (const Error& error) {
    PyErr_SetString(PyExc_RuntimeError, repair_utf8(error.what()).c_str());
  }
}

void bind_chat(nb::module_& module) {
  nb::class_<ToolCall>(module, "ToolCall").def(nb::init<std::string, std::string, std::string>());
  nb::class_<Tool>(module, "Tool").def(nb::init<std::string, std::string, std::string, bool>());
  nb::enum_<Role>(module, "Role")
      .value("system", Role::system)
      .value("user", Role::user)
      .value("assistant", Role::assistant)
      .value("tool", Role::tool);
  module.def("role_named", [](std::string_view name) {
    const std::optional<Role> role = role_named(name);
    if (!role) throw Refusal::because(fmt::format("a role must be {}", kRoleNames), "role", printable(name));
    return *role;
  });
  nb::class_<Message>(module, "Message")
      .def(nb::init<Role, std::string>())
      .def_rw("reasoning", &Message::reasoning)
      .def_rw("calls", &Message::calls)
      .def_rw("call_id", &Message::call_id);
  nb::enum_<ToolChoice>(module, "ToolChoice")
      .value("automatic", ToolChoice::automatic)
      .value("none", ToolChoice::none)
      .value("required", ToolChoice::required)
      .value("named", ToolChoice::named);
  nb::class_<Thinking>(module, "Thinking")
      .def_rw("enabled", &Thinking::enabled)
      .def_rw("budget_tokens", &Thinking::budget_tokens)
      .def_rw("reserve_tokens", &Thinking::reserve_tokens)
      .def("set_effort", [](Thinking& thinking, std::string_view name) { set_effort(name, thinking); });
  nb::class_<Chat>(module, "Chat")
      .def(nb::init<>())
      .def_rw("messages", &Chat::messages)
      .def_rw("tools", &Chat::tools)
      .def_rw("allowed_tools", &Chat::allowed_tools)
      .def_rw("tool_choice", &Chat::tool_choice)
      .def_rw("answer_schema", &Chat::answer_schema)
      .def_rw("parallel_calls", &Chat::parallel_calls)
      .def_rw("thinking", &Chat::thinking)
      .def("set_template_variables",
           [](Chat& chat, std::string object) { set_template_variables(std::move(object), chat); });
  module.attr("NO_PARAMETERS") = kNoParameters;
  module.attr("ANY_OBJECT") = kAnyObject;
}

void bind_query(nb::module_& module) {
  nb::class_<RawText>(module, "RawText").def(nb::init<std::string, bool>());
  nb::enum_<Compression>(module, "Compression")
      .value("off", Compression::off)
      .value("auto", Compression::automatic)
      .value("always", Compression::always);
  nb::class_<SamplingParams>(module, "SamplingParams")
      .def_rw("temperature", &SamplingParams::temperature)
      .def_rw("top_k", &SamplingParams::top_k)
      .def_rw("top_p", &SamplingParams::top_p)
      .def_rw("min_p", &SamplingParams::min_p)
      .def_rw("repetition_penalty", &SamplingParams::repetition_penalty)
      .def_rw("presence_penalty", &SamplingParams::presence_penalty)
      .def_rw("frequency_penalty", &SamplingParams::frequency_penalty)
      .def_rw("penalty_window", &SamplingParams::penalty_window)
      .def_rw("logit_bias", &SamplingParams::logit_bias);
  module.attr("WIDEST_PENALTY_WINDOW") = kPenaltyWindowRange.high;
  nb::class_<Query>(module, "Query")
      .def(nb::init<Prompt>())
      .def_rw("max_tokens", &Query::max_tokens)
      .def_rw("sampling", &Query::sampling)
      .def_rw("seed", &Query::seed)
      .def_rw("stops", &Query::stops)
      .def_rw("schema", &Query::schema)
      .def_rw("first_logits", &Query::first_logits)
      .def_rw("cache_salt", &Query::cache_salt)
      .def_rw("read_cache", &Query::read_cache)
      .def_rw("exact_only", &Query::exact_only)
      .def_rw("exact_prefill", &Query::exact_prefill)
      .def_rw("compression", &Query::compression)
      .def_rw("keep_ratio", &Query::keep_ratio)
      .def_rw("session", &Query::session);
}

void bind(nb::module_& module) {
  using Release = nb::call_guard<nb::gil_scoped_release>;
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.def("run_program", [](const std::vector<nb::bytes>& given) {
    std::vector<std::string> words;
    std::ranges::transform(given, std::back_inserter(words), string_of);
    const nb::gil_scoped_release release;
    return cli::run_program(std::move(words));
  });
  module.def("decode_text", [](const nb::bytes& file) { return decode_text(string_of(file), "an attached file"); });
  bind_chat(module);
  bind_query(module);
  nb::class_<Events>(module, "Events")
      .def("__iter__", [](nb::handle self) { return self; })
      .def("__next__", &Events::next)
      .def("close", &Events::close, Release());
  nb::class_<Core>(module, "Core")
      .def(nb::init<const nb::bytes&, const Keywords&>())
      .def("start", &Core::start, Release())
      .def(
          "tokenize", [](Core& core, const Query& query) { return core.open()->prompt_tokens(query.prompt); },
          Release())
      .def(
          "props", [](Core& core) { return dump(props_json(*core.open())); }, Release())
      .def(
          "stats", [](Core& core) { return dump(stats_json(core.open()->engine().status())); }, Release())
      .def(
          "clear_cache", [](Core& core) { core.open()->clear_cache(); }, Release())
      .def("close", &Core::close, Release());
}

}  // namespace
}  // namespace tidepool

NB_MODULE(_core, module) { tidepool::bind(module); }
