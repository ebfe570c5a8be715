#pragma once

#include "device/precision.h"
#include "model/model.h"

namespace tidepool {

// Of a GPU's products, unless the user chooses. Rounding to int8 must cost little beside the file's own quantisation.
Precision usual_precision(const Model& model);

}  // namespace tidepool
