#pragma once

#include "engine/compress/compressor.h"
#include "server/proxy/upstream.h"
#include "service/completion_backend.h"
#include "service/options.h"

namespace tidepool::server {

// Compresses prompts with a scorer of its own, and lets another server answer them.
class Proxy final : public service::CompletionBackend {
 public:
  // `upstream` has been checked.
  Proxy(Upstream upstream, const CompressionSettings& settings, const ScorerPlan& plan, const DeviceOptions& device,
        service::Options options, const Progress& progress);

  // An estimate, by the scorer's tokenizer and without a template.
  int count_tokens(const service::Prompt& prompt) const override;

  const std::string& model_name() const override { return name_; }
  const Plan* plan() const override { return nullptr; }

 private:
  std::unique_ptr<service::EventSource> start_valid(service::Query query) override;

  Upstream upstream_;
  service::Options options_;
  std::string name_;
  Scorer scorer_;
  Compressor compressor_;
};

}  // namespace tidepool::server
