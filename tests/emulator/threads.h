#pragma once

#include <vector_types.h>

#include <array>
#include <cstddef>
#include <functional>
#include <string_view>

// Of the running thread.
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

// A grid's threads, as fibers. Each runs until it has to wait, and a warp goes as far ahead of the others as it may, so
// a missing barrier gives a wrong result every time.
namespace tidepool::emulator {

inline constexpr int kLanes = 32;
inline constexpr int kMaxBlockThreads = 1024;

// Calls `kernel` in every thread, and returns when all have ended. One grid runs at a time.
void run_grid(dim3 blocks, dim3 threads, size_t dynamic_shared_bytes, const std::function<void()>& kernel);

// The rest is for the running thread.

// Ends the process, naming the thread.
[[noreturn]] void fault(std::string_view what);

int lane();

// Once all the warp's lanes have called this or ended, `instruction` runs once on their operands. Those of a lane that
// has ended are null.
using WarpOperands = std::array<void*, kLanes>;
using WarpInstruction = void (*)(const WarpOperands&);
void converge(WarpInstruction instruction, void* operands);

// Waits for all the block's threads that have not ended. Returns whether any of them gave a true predicate.
bool sync_block(bool predicate);
// Waits until so many threads have named this barrier.
void sync_threads(int barrier, int threads);

// Lets other blocks run, up to one for each SM. Without this call they run one after another.
void yield_to_other_blocks();

class SharedMemory;
SharedMemory& shared_memory();

class AsyncCopies;
AsyncCopies& async_copies();

}  // namespace tidepool::emulator
