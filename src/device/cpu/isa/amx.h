#pragma once

#include "device/cpu/dense_kernels.h"
#include "device/cpu/isa/simd.h"

#if defined(__AVX512F__)
namespace tidepool::cpu::TIDEPOOL_ISA {

// This thread's AMX tiles, set up for the exact dot products of one group: 16 rows of inputs with each strand's codes.
// It is assembly, because GCC's intrinsics do not tell the compiler what memory they read.
class MatrixUnit {
 public:
  static constexpr int kRows = 16;
  static constexpr int kCodeWords = kGroupColumns / 4;

  using Codes = Ints[kStrands][kCodeWords];  // unsigned
  using Dots = Ints[kStrands][kRows];

  // Tiles 0 to 3 hold the codes, 4 the inputs, and 5 to 7 results.
  MatrixUnit() {
    static constexpr struct alignas(64) {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, kGroupColumns, 64, 64, 64};
      uint8_t rows[16] = {kCodeWords, kCodeWords, kCodeWords, kCodeWords, kRows, kRows, kRows, kRows};
    } kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  ~MatrixUnit() { asm volatile("tilerelease"); }
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;

  void take(const Codes& codes) {
    load_tile<0>(codes[0], sizeof(Ints));
    load_tile<1>(codes[1], sizeof(Ints));
    load_tile<2>(codes[2], sizeof(Ints));
    load_tile<3>(codes[3], sizeof(Ints));
  }

  void multiply(const QuantisedGroup* inputs, Dots& dots) {
    load_tile<4>(inputs->codes, sizeof *inputs);
    start<0, 5>();
    start<1, 6>();
    start<2, 7>();
    store_tile<5>(dots[0]);
    start<3, 5>();
    store_tile<6>(dots[1]);
    store_tile<7>(dots[2]);
    store_tile<5>(dots[3]);
  }

 private:
  template <int kTile>
  static void load_tile(const void* from, size_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  static void store_tile(Ints* to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(sizeof(Ints)), "i"(kTile) : "memory");
  }
  template <int kCodes, int kResult>
  static void start() {
    asm volatile("tilezero %%tmm%c1\ntdpbsud %%tmm%c0, %%tmm4, %%tmm%c1" ::"i"(kCodes), "i"(kResult));
  }
};

}  // namespace tidepool::cpu::TIDEPOOL_ISA
#endif
