#pragma once

#include <optional>

#include "base/progress.h"
#include "kv/paging_stats.h"
#include "model/footprint.h"
#include "model/offload.h"

namespace tidepool {

// Puts the weights of a range of layers on a device or, as `offload` says, in host memory that it can read. The copies
// lie in `model`, which must outlive this.
class StageWeights {
 public:
  StageWeights(Device& device, Model& model, LayerRange range, const Offload& offload)
      : device_(device), model_(model), range_(range), offload_(offload) {}

  static void plan(const Backend& backend, const Model& model, LayerRange range, const Offload& offload,
                   Footprint& footprint);

  void load(const Progress& progress = {}, std::string_view task = {});
  void free();
  bool loaded() const { return loaded_; }

  // Null unless some layers are streamed.
  LayerStream* stream() { return stream_ ? &*stream_ : nullptr; }
  // Of the experts that may be on the host. This waits for the device.
  PagingStats read_stats() const;

 private:
  Device& device_;
  Model& model_;
  LayerRange range_;
  Offload offload_;
  bool loaded_ = false;
  std::optional<LayerStream> stream_;
  Buffer embedding_backing_;
};

}  // namespace tidepool
