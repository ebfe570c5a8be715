#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/schema/layout.h"
#include "text/schema/quoting.h"

namespace tidepool::schema {

// Indices that point to nothing.
inline constexpr int kNoFrame = -1;  // outside every array and object
inline constexpr int kNoItem = -1;
inline constexpr int kNoKey = -1;

// One reading of the text so far. Wherever a layout or a schema offers a choice, a thread follows each.
struct Thread {
  enum class Mode : uint8_t {
    in_part,     // a run, prose or the end
    after_part,  // only while something is owed, like the next
    key_start,
    item,  // where a key or an item may begin
    key,
    after_key,
    value,
    string,
    number,
    after_value,
  };

  Mode mode;
  int part;
  int frame = kNoFrame;   // the innermost open array or object
  uint32_t count = 0;     // blanks in a row, bytes of a run, or how much of a closing marker has just been seen
  std::string_view owed;  // the rest of a mark, which comes before anything else

  // Of a key, a string or a number. A listed key has the shape of its object.
  const Shape* shape = nullptr;
  const Quoting* quoting = nullptr;
  uint32_t begin = 0;
  bool past_line_end = false;  // that may follow the opening
  TextState text;
};

// Follows an answer through a layout, byte by byte. Unlike a context-free grammar it remembers what was written, so
// keys may come in any order, and a value can be validated where it ends. A copy goes on by itself.
class Matcher {
 public:
  class Trial;

  // Both must outlive this.
  Matcher(const Layout& layout, Shapes& shapes);

  // Returns false if no answer goes on so, and then has no threads left.
  bool accept(std::string_view bytes);

  const std::vector<Thread>& threads() const { return threads_; }
  const Part& part(const Thread& thread) const { return (*layout_)[thread.part]; }

 private:
  static constexpr int kEnd = 256;  // in place of a byte

  // A finished value or key. Neither items nor frames ever change, so threads share them by their indices.
  struct Item {
    const Shape* shape;
    uint32_t begin = 0;  // of a number, or within the quotes
    uint32_t end = 0;
    bool escapes = false;
    int word = 0;
    int last_child = kNoItem;
    int previous = kNoItem;
    int key = kNoKey;
    size_t hash = 0;  // where it must be unique
  };

  // An open array or object.
  struct Frame {
    const Shape* shape;
    Notation notation;
    int parent;
    int depth;
    int last = kNoItem;  // item
    uint32_t count = 0;
    int listed = 0;  // how many such keys it has, like the next
    int required = 0;
    int key = kNoKey;                   // that waits for its value
    const Choices* expected = nullptr;  // of the next value
  };

  // Appends to threads_ what its threads from `first` to `end` become. The byte is already in text_.
  bool step_all(size_t first, size_t end, int byte);
  void step(Thread thread, int byte);
  void step_part(Thread thread, int byte);
  void step_between(Thread thread, int byte);
  void step_text(Thread thread, uint8_t byte);
  void step_number(const Thread& thread, int byte);
  void merge_threads(size_t first);

  void go_on(const Thread& thread);
  void go_to(Thread::Mode mode, const Thread& from, int frame, std::string_view owed = {});
  void enter_part(int index);
  void begin_keys(const Thread& thread, const Quoting& quoting);
  void begin_text(Thread::Mode mode, const Thread& from, const Shape& shape, const Quoting& quoting,
                  std::string_view owed = {});
  void begin_value(const Thread& thread, int byte);
  void open(const Thread& thread, const Shape& shape, Notation notation);
  void end_text(const Thread& thread, std::string_view owed);
  void end_key(const Thread& thread, Item key, std::string_view owed);
  void end_value(const Thread& thread, int frame, Item item, std::string_view owed);

  const Choices& expected(const Thread& thread) const;
  Notation notation(const Thread& thread) const;
  bool can_add(const Frame& frame) const;
  bool takes_other_keys(const Frame& frame) const;
  bool has_unused(const Frame& frame, const Shape& shape, int first_word, int end_word) const;
  bool is_used_up(const Frame& frame, const Shape& shape) const;
  bool passes_check(const Item& item);
  bool may_look();
  std::string text_of(const Item& item) const;
  Json value_of(const Item& item);

  const Layout* layout_;
  Shapes* shapes_;
  std::string text_;
  std::vector<Item> items_;
  std::vector<Frame> frames_;
  std::vector<Thread> threads_;

  // Of the current step.
  bool ended_value_ = false;
  struct {
    const Schemas* schemas = nullptr;
    Types type = 0;
    bool passed = false;
  } last_check_;

  int64_t steps_ = 0;     // left for checks; once they are spent, values pass unchecked
  int64_t moves_ = 0;     // left for threads; once they are spent, only the first few go on
  bool blind_ = false;    // text_ lacks some characters of the open string
  bool doubted_ = false;  // so something has passed unchecked
};

// Tries continuations of the text, and leaves the matcher as it was.
class Matcher::Trial {
 public:
  explicit Trial(Matcher& matcher);
  ~Trial();
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  // Starts over with some of the matcher's threads. `blind` says that a few plain characters may come before the
  // continuations, within the string that the threads are in.
  void start(std::span<const Thread> threads, bool blind = false);
  // Keeps the first `depth` bytes of the continuation, and adds one. Returns false if no answer goes on so.
  bool step(size_t depth, int byte);
  // Whether the first `depth` bytes passed only because of what a blind trial cannot see.
  bool doubted(size_t depth) const { return levels_[depth].doubted; }

  // The work for one mask is bounded. Past that, a trial refuses some continuations that are possible.
  void spend(int64_t moves) { matcher_.moves_ -= moves; }
  bool spent() const { return matcher_.moves_ < 0; }

  bool takes(std::string_view bytes);
  bool can_end() { return step(0, kEnd); }

 private:
  struct Level {
    size_t first;  // of its threads
    size_t end;
    bool doubted;
  };

  Matcher& matcher_;
  size_t bytes_, items_, frames_, threads_;  // the matcher's own
  std::vector<Level> levels_;
};

}  // namespace tidepool::schema
