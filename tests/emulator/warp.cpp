#include "emulator/warp.h"

#include <array>
#include <bit>
#include <type_traits>

#include "emulator/half.h"
#include "emulator/threads.h"

namespace tidepool::emulator {
namespace {

constexpr int kQuadLanes = 4;  // that share a row of a fragment
constexpr int kTile = 8;

// `Operands` has a static execute(), which sees those of all lanes.
template <typename Operands>
void converge(Operands& own) {
  emulator::converge(Operands::execute, &own);
}

template <typename Operands>
Operands& of_lane(const WarpOperands& lanes, int lane) {
  if (lanes[lane] == nullptr) fault("an instruction needs a lane that has ended");
  return *static_cast<Operands*>(lanes[lane]);
}

struct Sync {
  static void execute(const WarpOperands& /*lanes*/) {}
};

struct Shuffle {
  static void execute(const WarpOperands& lanes) {
    for (void* each : lanes) {
      auto* own = static_cast<Shuffle*>(each);
      if (own != nullptr && lanes[own->source] != nullptr) own->result = of_lane<Shuffle>(lanes, own->source).value;
    }
  }

  uint64_t value;
  int source;
  uint64_t result = ~uint64_t{0};  // stays so if the source has ended
};

struct Ballot {
  static void execute(const WarpOperands& lanes) {
    unsigned votes = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      votes |= lanes[lane] != nullptr && of_lane<Ballot>(lanes, lane).predicate ? 1U << lane : 0;
    for (void* each : lanes) {
      if (each != nullptr) static_cast<Ballot*>(each)->result = votes;
    }
  }

  bool predicate;
  unsigned result = 0;
};

template <bool kTransposed>
struct LoadMatrices {
  using Halves = std::array<uint16_t, kTile>;

  static uint4 run(uint4 row) {
    LoadMatrices own{std::bit_cast<Halves>(row)};
    converge(own);
    return std::bit_cast<uint4>(own.result);
  }

  static void execute(const WarpOperands& lanes) {
    Halves rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = of_lane<LoadMatrices>(lanes, lane).row;
    for (int lane = 0; lane < kLanes; ++lane) {
      Halves& result = of_lane<LoadMatrices>(lanes, lane).result;
      for (int i = 0; i < kTile; ++i) {
        const Halves* matrix = rows + i / 2 * kTile;
        const int row = lane / kQuadLanes, column = lane % kQuadLanes * 2 + i % 2;
        result[i] = kTransposed ? matrix[column][row] : matrix[row][column];
      }
    }
  }

  Halves row;
  Halves result{};
};

// A word holds neighbours along the depth, and a quad's four words make a row of a tile. The words of `a` go through
// its tiles downwards first.
template <typename Input, typename Sum, int kRowTiles, int kDepthTiles>
struct Mma {
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(Input);
  static constexpr int kTileDepth = kQuadLanes * kPerWord;
  using Word = std::array<Input, kPerWord>;

  template <typename C, typename A, typename B>
  static C run(C c, A a, B b) {
    Mma own{std::bit_cast<decltype(Mma::c)>(c), std::bit_cast<decltype(Mma::a)>(a), std::bit_cast<decltype(Mma::b)>(b)};
    converge(own);
    return std::bit_cast<C>(own.c);
  }

  static Sum widen(Input value) {
    if constexpr (std::is_same_v<Input, half>)
      return to_float(value);
    else
      return value;
  }

  static void execute(const WarpOperands& lanes) {
    constexpr int kRows = kRowTiles * kTile, kDepth = kDepthTiles * kTileDepth;
    Sum left[kDepth][kRows], right[kDepth][kTile], sums[kTile][kRows] = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      const Mma& own = of_lane<Mma>(lanes, lane);
      for (int i = 0; i < kDepthTiles * kPerWord; ++i) {
        const int tile = i / kPerWord, depth = tile * kTileDepth + lane % kQuadLanes * kPerWord + i % kPerWord;
        right[depth][lane / kQuadLanes] = widen(own.b[tile][i % kPerWord]);
        for (int down = 0; down < kRowTiles; ++down)
          left[depth][down * kTile + lane / kQuadLanes] = widen(own.a[tile * kRowTiles + down][i % kPerWord]);
      }
    }
    for (int column = 0; column < kTile; ++column) {
      for (int depth = 0; depth < kDepth; ++depth) {
        for (int row = 0; row < kRows; ++row) sums[column][row] += left[depth][row] * right[depth][column];
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 2 * kRowTiles; ++i)
        of_lane<Mma>(lanes, lane).c[i] += sums[lane % kQuadLanes * 2 + i % 2][i / 2 * kTile + lane / kQuadLanes];
    }
  }

  std::array<Sum, 2 * kRowTiles> c;
  std::array<Word, kRowTiles * kDepthTiles> a;
  std::array<Word, kDepthTiles> b;
};

}  // namespace

void sync_warp() {
  Sync own;
  converge(own);
}

uint64_t shuffle(uint64_t value, int source_lane) {
  Shuffle own{.value = value, .source = source_lane & (kLanes - 1)};
  converge(own);
  return own.result;
}

unsigned ballot(bool predicate) {
  Ballot own{predicate};
  converge(own);
  return own.result;
}

uint4 load_matrices(uint4 row) { return LoadMatrices<false>::run(row); }
uint4 load_matrices_transposed(uint4 row) { return LoadMatrices<true>::run(row); }

float4 mma_m16n8k8(float4 c, uint2 a, uint32_t b) { return Mma<half, float, 2, 1>::run(c, a, b); }
float4 mma_m16n8k16(float4 c, uint4 a, uint2 b) { return Mma<half, float, 2, 2>::run(c, a, b); }
int2 mma_m8n8k16(int2 c, uint32_t a, uint32_t b) { return Mma<int8_t, int, 1, 1>::run(c, a, b); }
int4 mma_m16n8k32(int4 c, uint4 a, uint2 b) { return Mma<int8_t, int, 2, 2>::run(c, a, b); }

}  // namespace tidepool::emulator
