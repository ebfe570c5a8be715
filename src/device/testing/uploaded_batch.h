#pragma once

#include <utility>

#include "device/batch_builder.h"
#include "device/transfer.h"

namespace tidepool::testing {

// A batch together with the host and device memory that it points to.
class UploadedBatch {
 public:
  UploadedBatch(Device& device, BatchBuilder builder)
      : builder_(std::move(builder)),
        rows_(upload(device, builder_.rows())),
        spans_(upload(device, builder_.spans())) {}

  Batch batch() const { return builder_.batch(rows_.data<Row>(), spans_.data<Span>()); }

 private:
  BatchBuilder builder_;
  Buffer rows_;
  Buffer spans_;
};

}  // namespace tidepool::testing
