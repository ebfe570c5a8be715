#pragma once

#include <cuda_fp16.h>

#ifdef __F16C__
#include <immintrin.h>
#else
#include "base/half.h"
#endif

// Much of an emulated product's time goes to these, so they are the processor's own where it has them.
namespace tidepool::emulator {

#ifdef __F16C__
inline float to_float(half value) { return _cvtsh_ss(value.bits); }
inline half to_half(float value) { return {_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)}; }
#else
inline float to_float(half value) { return f16_to_float(value.bits); }
inline half to_half(float value) { return {float_to_f16(value)}; }
#endif

}  // namespace tidepool::emulator
