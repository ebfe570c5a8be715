#pragma once

#include "base/stopwatch.h"
#include "base/wakeup.h"
#include "kv/kv_group.h"

namespace tidepool {

// Brings the index of cached chunks back to the devices. Steps queue behind those copies, so it makes a few at a time.
class IndexLoader {
 public:
  IndexLoader(KvGroup& kv, const Wakeup& wakeup) : kv_(kv), wakeup_(wakeup) {}

  // Call it between steps, until it says that the sequence has all of its index.
  bool advance(int sequence);

 private:
  KvGroup& kv_;
  Wakeup wakeup_;
  Stopwatch since_copies_;
};

}  // namespace tidepool
