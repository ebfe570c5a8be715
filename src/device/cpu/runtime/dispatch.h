#pragma once

#include "device/backend.h"

// The files in isa/ are compiled once per instruction set, into the namespace that TIDEPOOL_ISA names.

namespace tidepool::cpu {

inline CpuIsa best_isa_up_to(CpuIsa isa) {
  while (!cpu_has(isa)) isa = static_cast<CpuIsa>(static_cast<int>(isa) - 1);
  return isa;
}

}  // namespace tidepool::cpu

// Declares a function that those files define.
#define TIDEPOOL_DECLARE_KERNEL(...) \
  namespace portable {               \
  __VA_ARGS__;                       \
  }                                  \
  namespace neon {                   \
  __VA_ARGS__;                       \
  }                                  \
  namespace avx2 {                   \
  __VA_ARGS__;                       \
  }                                  \
  namespace avx_vnni {               \
  __VA_ARGS__;                       \
  }                                  \
  namespace avx512 {                 \
  __VA_ARGS__;                       \
  }

// Its copy for one CpuIsa. That of AVX-512 serves AMX too.
#if defined(__x86_64__)
#define TIDEPOOL_KERNEL(isa, name)              \
  ((isa) >= CpuIsa::avx512     ? avx512::name   \
   : (isa) == CpuIsa::avx_vnni ? avx_vnni::name \
   : (isa) == CpuIsa::avx2     ? avx2::name     \
                               : portable::name)
#elif defined(__aarch64__)
#define TIDEPOOL_KERNEL(isa, name) ((isa) == CpuIsa::neon ? neon::name : portable::name)
#else
#define TIDEPOOL_KERNEL(isa, name) portable::name
#endif
