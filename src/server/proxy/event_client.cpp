#include "server/proxy/event_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <cmath>

#include <utility>

#include "base/assert.h"
#include "service/refusal.h"

namespace tidepool::server {
namespace {

using service::Refusal;

constexpr size_t kLongestEvent = 16 << 20;  // bytes

size_t append_to(char* data, size_t /*one*/, size_t size, void* text) {
  std::string& unread = *static_cast<std::string*>(text);
  if (unread.size() > kLongestEvent) return 0;
  unread.append(data, size);
  return size;
}

}  // namespace

struct EventClient::Handles {
  ~Handles() {
    curl_multi_remove_handle(multi, easy);
    curl_easy_cleanup(easy);
    curl_multi_cleanup(multi);
    curl_slist_free_all(headers);
  }

  CURLM* multi = curl_multi_init();
  CURL* easy = curl_easy_init();
  curl_slist* headers = nullptr;
};

EventClient::EventClient(const Upstream& upstream, std::string_view path, const std::string& body)
    : timeout_seconds_(upstream.timeout_seconds), curl_(std::make_unique<Handles>()) {
  auto& [multi, easy, headers] = *curl_;
  TIDEPOOL_ASSERT(multi != nullptr && easy != nullptr);
  for (const char* header : {"Content-Type: application/json", "Accept: text/event-stream", "Expect:"})
    headers = curl_slist_append(headers, header);
  if (!upstream.key.empty()) {
    curl_easy_setopt(easy, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(easy, CURLOPT_XOAUTH2_BEARER, upstream.key.c_str());
  }
  curl_easy_setopt(easy, CURLOPT_URL, fmt::format("{}{}", upstream.base.value(), path).c_str());
  curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(easy, CURLOPT_USERAGENT, "tidepool");
  curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(easy, CURLOPT_COPYPOSTFIELDS, body.c_str());
  curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, append_to);
  curl_easy_setopt(easy, CURLOPT_WRITEDATA, &unread_);
  curl_multi_add_handle(multi, easy);
}

EventClient::~EventClient() = default;

void EventClient::interrupt() { curl_multi_wakeup(curl_->multi); }

void EventClient::poll(std::chrono::milliseconds wait) {
  if (closed_) return;
  const size_t before = unread_.size();
  int count = 0;
  const double seconds =
      std::clamp(timeout_seconds_ - silence_.seconds(), 0.0, std::chrono::duration<double>(wait).count());
  curl_multi_poll(curl_->multi, nullptr, 0, static_cast<int>(std::ceil(1000 * seconds)), nullptr);
  curl_multi_perform(curl_->multi, &count);
  if (unread_.size() > before) silence_ = {};
  const CURLMsg* end = curl_multi_info_read(curl_->multi, &count);
  closed_ = end != nullptr;
  if (streaming()) cut_events();
  // A stream that breaks off is judged by what it has brought.
  if (closed_ && end->data.result != CURLE_OK && !streaming())
    throw Refusal(Refusal::Kind::upstream_failed,
                  fmt::format("the upstream server gave no answer: {}", curl_easy_strerror(end->data.result)));
  if (!closed_ && silence_.seconds() > timeout_seconds_)
    throw Refusal(Refusal::Kind::upstream_silent,
                  fmt::format("the upstream server was silent for {} s", timeout_seconds_));
}

bool EventClient::streaming() const {
  const char* type = nullptr;
  curl_easy_getinfo(curl_->easy, CURLINFO_CONTENT_TYPE, &type);
  return status() == 200 && type != nullptr && std::string_view(type).starts_with("text/event-stream");
}

int EventClient::status() const {
  long code = 0;
  curl_easy_getinfo(curl_->easy, CURLINFO_RESPONSE_CODE, &code);
  return static_cast<int>(code);
}

std::optional<std::string> EventClient::take_event() {
  if (events_.empty()) return {};
  std::string data = std::move(events_.front());
  events_.pop_front();
  return data;
}

void EventClient::cut_events() {
  if (closed_) unread_ += "\n\n";
  size_t begin = 0;
  for (size_t end = 0; (end = unread_.find('\n', begin)) != std::string::npos; begin = end + 1) {
    std::string_view line = std::string_view(unread_).substr(begin, end - begin);
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (line.starts_with("data:")) data_ += line.substr(line.starts_with("data: ") ? 6 : 5);
    if (line.empty() && !data_.empty()) events_.push_back(std::exchange(data_, {}));
  }
  unread_.erase(0, begin);
  if (data_.size() > kLongestEvent)
    throw Refusal(Refusal::Kind::upstream_failed, "the upstream server sent an event without end");
}

}  // namespace tidepool::server
