#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/token.h"
#include "device/batch.h"
#include "format/tensor.h"

// Arguments of the ops that keep no keys: projections, the recurrent mixer and sampling. Pointers are to device memory.
namespace tidepool {

inline constexpr int kMaxMatrixParts = 4;
inline constexpr int kMatrixColumnMultiple = 32;

enum class Activation : uint8_t { silu, gelu, softplus };

// SiLU, and GELU in its tanh form, are both x * sigmoid(this). `Values` is float or a vector of floats.
template <typename Values>
constexpr Values sigmoid_argument(Activation activation, Values x) {
  return activation == Activation::silu ? x : x * (1.5957691F + 0.07135482F * x * x);
}

// Weights that share an input, each of any type and any number of rows. Their outputs lie side by side; or, if gated,
// there are two of one shape and the output is activation(first) * second.
struct MatrixSource {
  std::vector<TensorView> parts;
  bool gated = false;
  Activation activation = Activation::silu;  // or gelu
  bool lookup_only = false;                  // an embedding that no product reads
  bool makes_logits = false;  // of tokens or experts, where small differences decide, so it keeps 16 bits

  int inputs() const { return parts.front().columns; }
  int rows() const {
    int total = 0;
    for (const TensorView& part : parts) total += part.rows;
    return total;
  }
  size_t bytes() const {
    size_t total = 0;
    for (const TensorView& part : parts) total += part.bytes();
    return total;
  }
  int outputs() const { return gated ? rows() / 2 : rows(); }
};

// A MatrixSource in one device's own layout. It may go on reading the source's memory.
class Matrix {
 public:
  explicit Matrix(const MatrixSource& source) : inputs_(source.inputs()), outputs_(source.outputs()) {}
  virtual ~Matrix() = default;

  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }

 private:
  int inputs_;
  int outputs_;
};

// out[r] = the row of `table`, which has one part, that the batch's token r names, times `scale`.
struct EmbedArgs {
  const Matrix* table = nullptr;
  Batch batch;
  float* out = nullptr;  // [row_count][inputs]
  float scale = 1;
};

// out[r] = in[indices[r]]
struct GatherArgs {
  const float* in = nullptr;
  const int32_t* indices = nullptr;
  int rows = 0;
  int width = 0;
  float* out = nullptr;
};

// out = matrix * norm(in) + bias, added to what is there if `accumulate`.
struct MatmulArgs {
  const Matrix* matrix = nullptr;
  const float* in = nullptr;  // [rows][inputs]
  int rows = 0;
  const float* norm = nullptr;  // [inputs] RMS norm weights, or null
  float epsilon = 0;
  const float* bias = nullptr;  // [matrix rows], added before the gate; or null
  bool accumulate = false;
  float* out = nullptr;  // [rows][outputs]
};

struct DeltaShape {
  static constexpr int kHeadSize = 128;
  static constexpr int kConvWidth = 4;

  int key_heads = 0;
  int value_heads = 0;
  bool tiled = false;  // GGUF's order of value heads, not that of transformers

  constexpr int key_head(int value_head) const {
    return tiled ? value_head % key_heads : value_head / (value_heads / key_heads);
  }
  constexpr int channels() const { return (2 * key_heads + value_heads) * kHeadSize; }
  constexpr int outputs() const { return value_heads * kHeadSize; }
  constexpr int row_size() const { return channels() + outputs() + 2 * value_heads; }

  // Per sequence. The layout is the device's own; all zeros is the empty sequence.
  constexpr size_t state_floats() const {
    return static_cast<size_t>(outputs()) * kHeadSize + static_cast<size_t>(kConvWidth) * channels();
  }
  // Per row of a draft: its inputs to the convolution, and what it did to each head, in the device's own terms.
  static constexpr int kHeadJournal = 2 * kHeadSize + 4;
  constexpr size_t journal_floats() const { return static_cast<size_t>(value_heads) * kHeadJournal + channels(); }
};

// Gated DeltaNet. q, k, v = silu(causal convolution); q and k get unit length per head, q then 1 / sqrt(kHeadSize).
// Per value head, with b = sigmoid(beta): S *= exp(decay * softplus(alpha + dt_bias)); S += k (b (v - S'k))';
// out = norm(S'q) * silu(z). A row of a draft continues from its parent.
struct DeltaArgs {
  DeltaShape shape;
  Batch batch;
  const float* in = nullptr;       // [row_count][row_size]: q | k | v | z | alpha | beta
  const float* conv = nullptr;     // [channels][kConvWidth], oldest first
  const float* decay = nullptr;    // [value_heads], negative
  const float* dt_bias = nullptr;  // [value_heads]
  const float* norm = nullptr;     // [kHeadSize]
  float epsilon = 0;
  float* state = nullptr;    // [sequence][state_floats]
  float* out = nullptr;      // [row_count][outputs]
  float* journal = nullptr;  // out, for the rows of drafts: [generated_rows][journal_floats]; or null
};

// logit = (logit > 0 ? logit / penalty : logit * penalty) + bias. A row names a token at most once.
struct LogitEdit {
  Token token;
  float penalty;
  float bias;
};

inline constexpr int kMaxEditsPerRow = 4096;

// In the order of transformers: edits, temperature, top-k, top-p, min-p. Tokens that tie at a cut all stay.
struct SampleRow {
  float temperature;  // 0 takes the largest logit, and the lowest token among equals
  int32_t top_k;      // 0 for all
  float top_p;
  float min_p;
  int32_t first_edit;
  int32_t edits;
  uint64_t noise_key;
};

// The draw is the kept token with the largest logit / temperature - log(-log(u)). Since u depends on the key and the
// token alone, the order of evaluation, the batch and the device do not matter.
constexpr float sampling_uniform(uint64_t noise_key, Token token) {
  uint64_t x = noise_key + (static_cast<uint64_t>(token) + 1) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
  return (static_cast<float>(x >> 41) + 0.5F) * 0x1p-23F;
}

// Sets to minus infinity the logit of each token t for which bit t % 32 of word t / 32 is clear.
struct MaskArgs {
  float* logits = nullptr;  // one row
  int vocabulary = 0;
  const uint32_t* allowed = nullptr;
};

// Writes a token within the vocabulary whatever the logits hold.
struct SampleArgs {
  float* logits = nullptr;  // [rows][vocabulary]; the edits are made in place
  int rows = 0;
  int vocabulary = 0;
  const SampleRow* settings = nullptr;  // [rows]
  const LogitEdit* edits = nullptr;
  Token* out = nullptr;           // [rows]
  float* drawn_logits = nullptr;  // [rows], or null: each drawn token's logit as it was before the edits
};

// Turns the batch and the sampling of one reply row into those of the next, whose token is the one just sampled.
struct NextRowArgs {
  Row* row = nullptr;
  Span* span = nullptr;
  SampleRow* settings = nullptr;
  uint64_t noise_key = 0;
  const Token* sampled = nullptr;
  Token* copy = nullptr;  // of that token: in pinned memory, or null

  constexpr void apply() const {
    row->token = *sampled;
    ++row->position;
    ++span->start;
    settings->noise_key = noise_key;
    if (copy != nullptr) *copy = row->token;
  }
};

}  // namespace tidepool
