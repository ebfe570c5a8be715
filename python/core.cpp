#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <future>
#include <mutex>

#include "cli/commands.h"
#include "cli/program.h"
#include "cli/service_loader.h"
#include "server/protocols/common.h"
#include "server/routes.h"
#include "text/unicode.h"

// The service, for the Python package. Settings come as the flags of `serve` and requests as the bodies of its routes,
// so each is read, checked and documented in one place.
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

// Arguments come as bytes, since a path need not be UTF-8.
std::vector<std::string> words_of(const std::vector<nb::bytes>& arguments) {
  std::vector<std::string> words;
  words.reserve(arguments.size());
  for (const nb::bytes& word : arguments) words.emplace_back(word.c_str(), word.size());
  return words;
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
    if (const auto* failed = std::get_if<Failed>(&event->what)) throw failed->why;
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
  Core(const nb::bytes& model, const std::vector<nb::bytes>& flags) {
    const cli::Arguments arguments = cli::arguments_of_embedder({model.c_str(), model.size()}, words_of(flags));
    std::atomic<bool> interrupted = false;
    std::future<void> loading = std::async(std::launch::async, [&] { load(arguments, interrupted); });
    try {
      wait_until([&] { return loading.wait_for(kSignalInterval) == std::future_status::ready; });
    } catch (const nb::python_error&) {
      interrupted = true;
      throw;
    }
    loading.get();
  }

  std::unique_ptr<Events> start(const std::string& request) {
    const std::shared_ptr<Service> service = open();
    const server::Json json = server::parse_body(request);
    const server::Field body(json);
    Query query = server::read_openai_options(body, service->options().sampling);
    query.prompt = prompt_of(body);
    query.exact_only |= body["exact_only"].flag().value_or(false);
    query.first_logits = body["first_logits"].flag().value_or(false);
    return std::make_unique<Events>(service, service->start(query));
  }

  std::vector<Token> tokenize(const std::string& request) {
    const server::Json json = server::parse_body(request);
    return open()->prompt_tokens(prompt_of(server::Field(json)));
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
  static Prompt prompt_of(const server::Field& body) {
    if (body["messages"].present()) return server::read_openai_chat(body);
    if (!body["prompt"].is_list()) return RawText{body["prompt"].text(), body["plain"].flag().value_or(false)};
    std::vector<Token> tokens;
    for (const server::Field& token : body["prompt"].items()) tokens.push_back(*token.required().integer(0, INT32_MAX));
    return tokens;
  }

  void load(const cli::Arguments& arguments, const std::atomic<bool>& interrupted) {
    const Progress show = cli::progress_for(arguments);
    const Progress progress = [&](std::string_view task, uint64_t done, uint64_t total) {
      if (interrupted) fail("interrupted");
      if (show) show(task, done, total);
    };
    service_ = cli::load_service(arguments, progress);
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

void bind(nb::module_& module) {
  using Release = nb::call_guard<nb::gil_scoped_release>;
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.def("run_program", [](const std::vector<nb::bytes>& given) {
    std::vector<std::string> words = words_of(given);
    const nb::gil_scoped_release release;
    return cli::run_program(std::move(words));
  });
  nb::class_<Events>(module, "Events")
      .def("__iter__", [](nb::handle self) { return self; })
      .def("__next__", &Events::next)
      .def("close", &Events::close, Release());
  nb::class_<Core>(module, "Core")
      .def(nb::init<const nb::bytes&, const std::vector<nb::bytes>&>())
      .def("start", &Core::start, Release())
      .def("tokenize", &Core::tokenize, Release())
      .def(
          "props", [](Core& core) { return server::props_text(*core.open()); }, Release())
      .def(
          "stats", [](Core& core) { return server::stats_text(*core.open()); }, Release())
      .def(
          "clear_cache", [](Core& core) { core.open()->clear_cache(); }, Release())
      .def("close", &Core::close, Release());
}

}  // namespace
}  // namespace tidepool

NB_MODULE(_core, module) { tidepool::bind(module); }
