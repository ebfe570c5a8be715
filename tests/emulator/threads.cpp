#include "emulator/threads.h"

#include <alloca.h>
#include <fmt/core.h>
#include <sanitizer/common_interface_defs.h>

#include <bit>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "emulator/async_copies.h"
#include "emulator/card.h"
#include "emulator/shared_memory.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace tidepool::emulator {
namespace {

using boost::context::fiber;
using Mask = uint32_t;  // of a warp's lanes, or of a block's warps

constexpr int kMaxWarps = kMaxBlockThreads / kLanes;
constexpr int kBarriers = 16;
constexpr size_t kStackBytes = 256 << 10;

size_t volume(dim3 extent) { return size_t{extent.x} * extent.y * extent.z; }

uint3 coordinates(size_t number, dim3 extent) {
  return {static_cast<unsigned>(number % extent.x), static_cast<unsigned>(number / extent.x % extent.y),
          static_cast<unsigned>(number / extent.x / extent.y)};
}

// Where the fiber that was left last is to be kept.
fiber* suspended = nullptr;

// Continues `next`, and returns when something continues `own`.
void switch_fibers(fiber& own, fiber& next) {
  suspended = &own;
  fiber left = std::move(next).resume();
  *suspended = std::move(left);
#ifdef __x86_64__
  // Boost's switch is called and never returns, after which the processor would mispredict every return up to the
  // kernel. This spare one puts its predictions back in step.
  asm volatile("lea 1f(%%rip), %%rax\n push %%rax\n ret\n 1:" ::: "rax", "memory");
#endif
}

// The place of one resident block. Its fibers serve block after block, and never end.
class Block {
 public:
  void start_grid(size_t dynamic_shared_bytes, const std::function<void()>& kernel) {
    kernel_ = &kernel;
    size_ = static_cast<int>(volume(blockDim));
    for (int number = 0; number < size_; ++number) {
      threads_[number].index = coordinates(number, blockDim);
      if (!threads_[number].context) threads_[number].context = make_fiber(number);
    }
    shared_.reset(dynamic_shared_bytes);
  }

  void start(uint3 index) {
    index_ = index;
    living_ = size_;
    for (int first = 0; first < size_; first += kLanes) {
      const Mask lanes = ~Mask{0} >> std::max(first + kLanes - size_, 0);
      warps_[first / kLanes] = {.living = lanes};
      wake(first / kLanes, lanes);
    }
    shared_.forget_contents();
  }

  // Runs until it ends or yields, and returns whether it has ended.
  bool run() {
    blockIdx = index_;
    switch_fibers(host_, choose_thread().context);
    return living_ == 0;
  }

  void yield() { switch_fibers(thread().context, host_); }

  void converge(WarpInstruction instruction, void* operands) {
    Warp& own = warp();
    if (own.converged != 0 && own.instruction != instruction) fault("a warp's lanes wait at different instructions");
    own.instruction = instruction;
    own.operands[lane()] = operands;
    own.converged |= lane_bit();
    sleep();
    execute_if_converged();
    run_others();
  }

  bool sync_block(bool predicate) {
    any_so_far_ |= predicate;
    sync_threads(0, living_);
    return any_;
  }

  void sync_threads(int number, int threads) {
    Barrier& barrier = barriers_.at(number);
    barrier.waiting[running_ / kLanes] |= lane_bit();
    sleep();
    if (++barrier.arrivals == threads) open(number);
    run_others();
  }

  int lane() const { return running_ % kLanes; }
  SharedMemory& shared() { return shared_; }
  AsyncCopies& copies() { return thread().copies; }

 private:
  struct Thread {
    fiber context;  // empty while it runs
    uint3 index;
    AsyncCopies copies;
  };

  struct Warp {
    Mask living = 0;
    Mask awake = 0;
    Mask converged = 0;  // wait to run `instruction`
    WarpInstruction instruction = nullptr;
    WarpOperands operands{};
  };

  struct Barrier {
    int arrivals = 0;
    std::array<Mask, kMaxWarps> waiting{};
  };

  Thread& thread() { return threads_[running_]; }
  Warp& warp() { return warps_[running_ / kLanes]; }
  Mask lane_bit() const { return Mask{1} << lane(); }

  fiber make_fiber(int number) {
    const auto serve = [this, number](fiber&& left) -> fiber {
      *suspended = std::move(left);
      // Stacks that all began on a page's border would compete for the same few lines of the cache.
      constexpr int kStagger = 448;
      [[maybe_unused]] void* volatile gap = alloca(number % kLanes * kStagger);
      while (true) {
        (*kernel_)();
        end_thread();
      }
    };
    return {std::allocator_arg, boost::context::protected_fixedsize_stack(kStackBytes), serve};
  }

  // Those that wait for all the others no longer wait for this one. Returns in a later block.
  void end_thread() {
    thread().copies.clear();
    warp().living &= ~lane_bit();
    warp().operands[lane()] = nullptr;
    sleep();
    if (--living_ == 0) return yield();
    execute_if_converged();
    if (barriers_[0].arrivals == living_) open(0);
    run_others();
  }

  void execute_if_converged() {
    Warp& own = warp();
    if (own.converged == 0 || own.converged != own.living) return;
    own.instruction(own.operands);
    wake(running_ / kLanes, std::exchange(own.converged, 0));
  }

  void open(int number) {
    if (number == 0) any_ = std::exchange(any_so_far_, false);
    const Barrier barrier = std::exchange(barriers_[number], {});
    for (int each = 0; each < kMaxWarps; ++each) {
      if (barrier.waiting[each] != 0) wake(each, barrier.waiting[each]);
    }
  }

  void sleep() {
    if ((warp().awake &= ~lane_bit()) == 0) awake_warps_ &= ~(Mask{1} << running_ / kLanes);
  }

  void wake(int warp_number, Mask lanes) {
    warps_[warp_number].awake |= lanes;
    awake_warps_ |= Mask{1} << warp_number;
  }

  // Returns when this thread is the first that is awake.
  void run_others() {
    Thread& own = thread();
    if (Thread& next = choose_thread(); &next != &own) switch_fibers(own.context, next.context);
  }

  Thread& choose_thread() {
    if (awake_warps_ == 0) fault("deadlock: every thread of the block waits for another");
    const auto first = [this](Mask mask) { return backwards_ ? 31 - std::countl_zero(mask) : std::countr_zero(mask); };
    const int warp_number = first(awake_warps_);
    running_ = warp_number * kLanes + first(warps_[warp_number].awake);
    threadIdx = thread().index;
    return thread();
  }

  const bool backwards_ = card().runs_backwards;
  const std::function<void()>* kernel_ = nullptr;
  uint3 index_{};
  int size_ = 0;
  int living_ = 0;
  unsigned running_ = 0;
  Mask awake_warps_ = 0;
  bool any_so_far_ = false;  // of the predicates at barrier 0
  bool any_ = false;         // when it last opened
  fiber host_;
  SharedMemory shared_;
  std::array<Barrier, kBarriers> barriers_;
  std::array<Warp, kMaxWarps> warps_;
  std::array<Thread, kMaxBlockThreads> threads_;
};

Block* running = nullptr;

}  // namespace

void run_grid(dim3 blocks, dim3 threads, size_t dynamic_shared_bytes, const std::function<void()>& kernel) {
  static std::mutex one_grid;
  static Block* const places = new Block[card().sm_count];  // never freed: ending a fiber throws through its stack
  const std::lock_guard lock(one_grid);
  gridDim = blocks;
  blockDim = threads;

  int used_places = 0;
  std::vector<Block*> vacant;
  std::deque<Block*> yielded;
  for (size_t started = 0, count = volume(blocks); started < count || !yielded.empty();) {
    if (started < count && vacant.empty() && used_places < card().sm_count)
      vacant.emplace_back(&places[used_places++])->start_grid(dynamic_shared_bytes, kernel);
    if (started < count && !vacant.empty()) {
      running = vacant.back();
      vacant.pop_back();
      running->start(coordinates(card().runs_backwards ? count - 1 - started : started, blocks));
      ++started;
    } else {
      running = yielded.front();
      yielded.pop_front();
    }
    running->run() ? vacant.push_back(running) : yielded.push_back(running);
  }
}

void fault(std::string_view what) {
  fmt::print(stderr, "fault in block ({}, {}, {}), thread ({}, {}, {}): {}\n", blockIdx.x, blockIdx.y, blockIdx.z,
             threadIdx.x, threadIdx.y, threadIdx.z, what);
  __sanitizer_print_stack_trace();
  std::abort();
}

int lane() { return running->lane(); }
void converge(WarpInstruction instruction, void* operands) { running->converge(instruction, operands); }
bool sync_block(bool predicate) { return running->sync_block(predicate); }
void sync_threads(int barrier, int threads) { running->sync_threads(barrier, threads); }
void yield_to_other_blocks() { running->yield(); }
SharedMemory& shared_memory() { return running->shared(); }
AsyncCopies& async_copies() { return running->copies(); }

}  // namespace tidepool::emulator
